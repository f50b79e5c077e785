"""Decoder-only Transformers, such as GPT-2."""
