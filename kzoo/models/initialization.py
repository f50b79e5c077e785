"""An initialization that makes attention heads look at nearby tokens."""

from typing import Any

import numpy as np

from kzoo.layers.positions import frequencies


def aim_at_neighbours(attention: Any, strength: float, query_turns: np.ndarray, key_turns: np.ndarray) -> None:
    """Makes each head's score peak, at `strength`, for the token `query_turn - key_turn` positions away.

    With even attention a token knows nothing of its neighbours, and training idles until heads like these
    emerge. Under rotary positions, biases alone make one: if the query's bias is the key's rotated by some
    positions, their dot product peaks at that distance. Only the fastest-turning pairs of features are used; the rest
    stay free for content.
    """
    head_width = attention.query.units // len(attention.head_numbers)
    query_turns, key_turns = query_turns[attention.head_numbers], key_turns[attention.key_head_numbers]
    speeds = frequencies(head_width, attention.positions.base)  # [E/2]
    used = speeds > 0.1
    size = used * np.sqrt(strength * np.sqrt(head_width) / used.sum())
    for projection, turns in ((attention.query, query_turns), (attention.key, key_turns)):
        angles = turns[:, None] * speeds  # [H, E/2]
        projection.bias.assign(np.concatenate([size * np.cos(angles), size * np.sin(angles)], axis=1).ravel())
