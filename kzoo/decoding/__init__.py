"""Greedy search, sampling and beam search, as one loop in the graph. It is handed functions, never a model."""

from kzoo.decoding.options import Options
from kzoo.decoding.search import search

__all__ = ["Options", "search"]
