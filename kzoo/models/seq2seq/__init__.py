"""Encoder-decoder Transformers, such as T5."""
