"""Layers that attention models are made of. Each also stands alone in any Keras model.

Shapes in comments, here and in the rest of kzoo:
B rows, T tokens, S source tokens, P picked positions, W windows,
D model width, H heads, E head width, F feed-forward width, V vocabulary, C classes.
"""

from kzoo.layers.attention.alignment import SoftAlignment
from kzoo.layers.attention.dot_product import DotProductAttention
from kzoo.layers.attention.multi_head import MultiHeadAttention
from kzoo.layers.attention.pooling import AttentionPooling
from kzoo.layers.attention.scored import ScoredAttention
from kzoo.layers.attention.scores import AdditiveScore, BilinearScore, DotScore
from kzoo.layers.attention.windows import MonotonicWindow, PredictedWindow
from kzoo.layers.blocks import DecoderBlock, EncoderBlock
from kzoo.layers.copying import CopyMechanism, coverage_loss
from kzoo.layers.feed_forward import FeedForward, GatedFeedForward
from kzoo.layers.heads import HeadTransform
from kzoo.layers.linear import Embedding, Linear
from kzoo.layers.masks import causal_mask, document_mask, padding_mask, window_mask
from kzoo.layers.norms import LayerNorm, RMSNorm
from kzoo.layers.positions import LearnedPositions, RelativePositions, RotaryPositions, SinusoidalPositions
from kzoo.layers.recurrence import BiRecurrence, Recurrence
from kzoo.layers.tokens import describe_tokens

__all__ = [
    "AdditiveScore",
    "AttentionPooling",
    "BiRecurrence",
    "BilinearScore",
    "CopyMechanism",
    "DecoderBlock",
    "DotProductAttention",
    "DotScore",
    "Embedding",
    "EncoderBlock",
    "FeedForward",
    "GatedFeedForward",
    "HeadTransform",
    "LayerNorm",
    "LearnedPositions",
    "Linear",
    "MonotonicWindow",
    "MultiHeadAttention",
    "PredictedWindow",
    "RMSNorm",
    "Recurrence",
    "RelativePositions",
    "RotaryPositions",
    "ScoredAttention",
    "SinusoidalPositions",
    "SoftAlignment",
    "causal_mask",
    "coverage_loss",
    "describe_tokens",
    "document_mask",
    "padding_mask",
    "window_mask",
]
