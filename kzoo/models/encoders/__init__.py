"""Bidirectional Transformers, such as BERT."""
