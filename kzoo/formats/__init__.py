"""Tasks to and from storage."""

from kzoo.formats.native import load, load_tokenizer, save

__all__ = ["load", "load_tokenizer", "save"]
