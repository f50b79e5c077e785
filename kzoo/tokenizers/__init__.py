"""Tokenizers that run inside a TensorFlow graph."""

from kzoo.tokenizers.tokenizer import Tokenizer
from kzoo.tokenizers.wordpiece import WordPiece

__all__ = ["Tokenizer", "WordPiece"]
