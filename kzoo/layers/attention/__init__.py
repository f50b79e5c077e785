"""Attention parts."""
