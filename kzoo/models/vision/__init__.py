"""Transformers for images and video clips."""
