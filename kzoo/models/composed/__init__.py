"""Transformers whose parts are chosen by name in the config."""
