"""Each optimizer against its paper's formula, in NumPy."""

import keras
import numpy as np
import pytest

from kzoo import InputError, training
from kzoo.training.optimizers import OPTIMIZERS

RATE, B1, B2, EPS, DECAY = 0.01, 0.9, 0.95, 1e-8, 0.1


def moments(state, g, t):
    state["m"] = B1 * state.get("m", 0) + (1 - B1) * g
    state["v"] = B2 * state.get("v", 0) + (1 - B2) * g * g
    return state["m"] / (1 - B1**t), state["v"] / (1 - B2**t)


def adamw(name, w, g, state, t):
    m, v = moments(state, g, t)
    return m / (np.sqrt(v) + EPS) + DECAY * w * (w.ndim > 1)


def bert_adam(name, w, g, state, t):
    moments(state, g, t)
    return state["m"] / (np.sqrt(state["v"]) + EPS) + DECAY * w * (w.ndim > 1)


def radam(name, w, g, state, t):
    m, v = moments(state, g, t)
    limit = 2 / (1 - B2) - 1
    rho = limit - 2 * t * B2**t / (1 - B2**t)
    if rho > 4:
        m = m * np.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) / (np.sqrt(v) + EPS)
    return m + DECAY * w * (w.ndim > 1)


def lamb(name, w, g, state, t):
    update = adamw(name, w, g, state, t)
    return update * np.linalg.norm(w) / np.linalg.norm(update) if w.ndim > 1 else update


def muon(name, w, g, state, t):
    if name != "kernel":
        return adamw(name, w, g, state, t)
    state["m"] = 0.95 * state.get("m", 0) + g
    u, s, vt = np.linalg.svd((g + 0.95 * state["m"]).reshape(-1, w.shape[-1]), full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(5):  # Newton-Schulz acts on the singular values alone
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return 0.2 * np.sqrt(max(len(u), vt.shape[1])) * (u * s @ vt).reshape(w.shape) + DECAY * w


FORMULAS = {"adamw": adamw, "bert_adam": bert_adam, "radam": radam, "lamb": lamb, "muon": muon}
WEIGHTS = [
    ("kernel", (3, 5)),
    ("kernel", (6, 2)),
    ("kernel", (2, 3, 4)),
    ("embeddings", (4, 3)),
    ("bias", (5,)),
    ("scale", (3,)),
]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_ten_steps_follow_the_formula(kind):
    made = OPTIMIZERS[kind](RATE, beta_1=B1, beta_2=B2, epsilon=EPS, weight_decay=DECAY)
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(made))
    expected = [np.random.normal(size=shape) for _, shape in WEIGHTS]
    variables = [keras.Variable(w.astype("float32"), name=name) for w, (name, _) in zip(expected, WEIGHTS, strict=True)]
    states = [{} for _ in WEIGHTS]
    for t in range(1, 11):
        gradients = [np.random.normal(size=w.shape).astype("float32") for w in expected]
        optimizer.apply([keras.ops.convert_to_tensor(g) for g in gradients], variables)
        for (name, _), w, g, state in zip(WEIGHTS, expected, gradients, states, strict=True):
            w -= RATE * FORMULAS[kind](name, w, g.astype(float), state, t)
    for variable, w in zip(variables, expected, strict=True):
        np.testing.assert_allclose(variable.numpy(), w, atol=2e-5, err_msg=variable.name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_sparse_gradients_of_a_plain_keras_model(kind):
    model = keras.Sequential([keras.layers.Embedding(5, 4), keras.layers.Dense(1)])
    model.compile(OPTIMIZERS[kind](0.05), "mse")
    losses = model.fit(np.array([0, 1, 1, 3]), np.array([1.0, -1, -1, 1]), epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("linear", [0.5, 1, 4 / 5, 3 / 5, 2 / 5, 1 / 5]),
        ("cosine", [0.5, 1, *((1 + np.cos(np.pi * np.arange(1, 5) / 5)) / 2)]),
        ("inverse_sqrt", [min(t**-0.5, t * 2**-1.5) * 2**0.5 for t in range(1, 7)]),  # Vaswani et al., equation 3
        ("warmup_flat_decay", [0.5, 1, 1, 3 / 4, 2 / 4, 1 / 4]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
    ],
)
@pytest.mark.parametrize("warmup", [2, 1 / 3])
def test_schedules(shape, expected, warmup):
    np.testing.assert_allclose([training.Schedule(shape, warmup, decay=0.5)(step, 6) for step in range(6)], expected)


def test_an_unknown_schedule_is_refused():
    with pytest.raises(InputError, match="cosine"):
        training.Schedule("cosign")
