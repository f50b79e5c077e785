"""Papers' formulas in NumPy, for one row with no padding."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def linear(layer, x):
    return x @ layer.kernel.numpy() + (layer.bias.numpy() if layer.use_bias else 0)


def cell(layer, x, state):
    """Hochreiter and Schmidhuber's LSTM with a forget gate, or Cho's GRU with its reset after the product."""
    kernel, recurrent, bias = layer.get_weights()
    if layer.kind == "lstm":
        i, f, g, o = np.split(x @ kernel + state[0] @ recurrent + bias, 4)
        memory = sigmoid(f) * state[1] + sigmoid(i) * np.tanh(g)
        return [sigmoid(o) * np.tanh(memory), memory]
    (xz, xr, xh), (hz, hr, hh) = np.split(x @ kernel + bias[0], 3), np.split(state[0] @ recurrent + bias[1], 3)
    z = sigmoid(xz + hz)
    return [z * state[0] + (1 - z) * np.tanh(xh + sigmoid(xr + hr) * hh), 0]


def states(layer, xs, state=None):
    found = [state or [np.zeros(layer.units)] * 2]
    for x in xs:
        found.append(cell(layer, x, found[-1]))
    return found[1:]


def read(layer, xs, state=None):
    return np.array([state[0] for state in states(layer, xs, state)])


def read_both_ways(layer, xs):
    return np.hstack([read(layer.forward, xs), read(layer.backward, xs[::-1])[::-1]])


def additive(score, query, keys, coverage=None):
    inner = linear(score.query, query) + linear(score.key, keys)
    return (
        np.tanh(inner if coverage is None else inner + np.outer(coverage, score.coverage.numpy()))
        @ score.vector.numpy()
    )


def pooling_weights(layer, xs):
    return softmax(np.tanh(linear(layer.key, xs)) @ layer.query.numpy())
