"""Layers for images and video clips."""
