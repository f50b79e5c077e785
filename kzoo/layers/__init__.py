"""Layers that attention models are made of. Each also stands alone in any Keras model.

Shapes in comments, here and in the rest of kzoo:
B rows, T tokens, S source tokens, P picked positions, W windows,
D model width, H heads, E head width, F feed-forward width, V vocabulary, C classes.
"""

from kzoo.layers.adaptive_norms import AdaNorm, PowerNorm
from kzoo.layers.attention.alignment import SoftAlignment
from kzoo.layers.attention.dot_product import DotProductAttention
from kzoo.layers.attention.factorised import FactorisedAttention
from kzoo.layers.attention.hashed import LshAttention
from kzoo.layers.attention.kernel import LinearAttention
from kzoo.layers.attention.low_rank import LowRankAttention
from kzoo.layers.attention.multi_head import MultiHeadAttention
from kzoo.layers.attention.pooling import AttentionPooling
from kzoo.layers.attention.relative import RelativeAttention, SegmentAttention
from kzoo.layers.attention.scored import ScoredAttention
from kzoo.layers.attention.scores import AdditiveScore, BilinearScore, DotScore
from kzoo.layers.attention.sliding import SpanAttention, WindowAttention
from kzoo.layers.attention.windows import MonotonicWindow, PredictedWindow
from kzoo.layers.blocks import DecoderBlock, EncoderBlock
from kzoo.layers.copying import CopyMechanism, coverage_loss
from kzoo.layers.experts import SwitchFeedForward
from kzoo.layers.feed_forward import FeedForward, GatedFeedForward
from kzoo.layers.halting import AdaptiveHalting
from kzoo.layers.heads import HeadTransform
from kzoo.layers.latents import LatentBottleneck
from kzoo.layers.linear import Embedding, Linear
from kzoo.layers.masks import causal_mask, document_mask, padding_mask, window_mask
from kzoo.layers.norms import LayerNorm, RMSNorm
from kzoo.layers.patches import Patches
from kzoo.layers.positions import (
    ConcatenatedPositions,
    ConvolvedPositions,
    LearnedPositions,
    RelativePositions,
    RotaryPositions,
    SinusoidalPositions,
)
from kzoo.layers.recurrence import BiRecurrence, Recurrence
from kzoo.layers.reversible import ReversibleBlock, call_reversible
from kzoo.layers.sets import SetPooling, graph_mask, tree_mask
from kzoo.layers.tokens import describe_tokens

__all__ = [
    "AdaNorm",
    "AdaptiveHalting",
    "AdditiveScore",
    "AttentionPooling",
    "BiRecurrence",
    "BilinearScore",
    "ConcatenatedPositions",
    "ConvolvedPositions",
    "CopyMechanism",
    "DecoderBlock",
    "DotProductAttention",
    "DotScore",
    "Embedding",
    "EncoderBlock",
    "FactorisedAttention",
    "FeedForward",
    "GatedFeedForward",
    "HeadTransform",
    "LatentBottleneck",
    "LayerNorm",
    "LearnedPositions",
    "Linear",
    "LinearAttention",
    "LowRankAttention",
    "LshAttention",
    "MonotonicWindow",
    "MultiHeadAttention",
    "Patches",
    "PowerNorm",
    "PredictedWindow",
    "RMSNorm",
    "Recurrence",
    "RelativeAttention",
    "RelativePositions",
    "ReversibleBlock",
    "RotaryPositions",
    "ScoredAttention",
    "SegmentAttention",
    "SetPooling",
    "SinusoidalPositions",
    "SoftAlignment",
    "SpanAttention",
    "SwitchFeedForward",
    "WindowAttention",
    "call_reversible",
    "causal_mask",
    "coverage_loss",
    "describe_tokens",
    "document_mask",
    "graph_mask",
    "padding_mask",
    "tree_mask",
    "window_mask",
]
