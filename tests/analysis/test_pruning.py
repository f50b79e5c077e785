import keras
import numpy as np
import pytest
import tensorflow as tf

import kzoo
from kzoo import analysis
from kzoo.analysis.pruning import gated
from kzoo.analysis.reading import read
from tests import toys


def some_heads(model):
    """Under grouped queries, layer 0 loses a whole group and layer 1 is left with uneven ones."""
    return [head for head in model.backbone.heads() if head[1:] in ((0, 0), (0, 1), (1, 2))]


def silence(model, heads):
    for kind, layer, number in heads:
        kernel = model.backbone.attentions()[kind][layer].out.kernel
        kernel.assign(kernel * (np.arange(16) // 4 != number)[:, None])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "modern", *toys.TRANSFORMERS])
def test_removing_heads_is_silencing_them(make, name):
    model = make(name)
    heads, inputs = some_heads(model), read(model, "the cat eats", "a dog" if model.kind == "seq2seq" else None).inputs
    pruned = analysis.remove_heads(analysis.remove_heads(model, heads[::2]), map(str, heads[1::2]))
    assert pruned.backbone.heads() == [head for head in model.backbone.heads() if head not in heads]
    assert pruned.count_params() <= model.count_params() - len(heads) * 2 * 4 * 16
    with gated(model, np.array([[head not in heads for head in model.backbone.heads()]], "float32")).applied():
        np.testing.assert_allclose(pruned(inputs), model(inputs), atol=2e-5)
    assert not np.allclose(pruned(inputs), model(inputs), atol=1e-3)
    silence(model, heads)
    np.testing.assert_allclose(pruned(inputs), model(inputs), atol=2e-5)
    if name in ("llama", "t5"):
        ours, expected = (x.infer("the cat", max_new_tokens=6, beams=2)[0] for x in (pruned, model))
        assert ours == expected | {"score": pytest.approx(expected["score"], abs=1e-4)}


@pytest.mark.slow
def test_a_pruned_model_is_saved_and_says_where_it_cannot_go(make, tmp_path):
    pruned, ids = analysis.remove_heads(make("bert"), ["encoder.1.2"]), np.array([[2, 7, 9, 3]])
    kzoo.save(pruned, tmp_path / "folder")
    pruned.save(tmp_path / "model.keras")
    for loaded in (kzoo.load(tmp_path / "folder"), keras.saving.load_model(tmp_path / "model.keras")):
        np.testing.assert_array_equal(loaded(ids), pruned(ids))
    attention = pruned.backbone.blocks[1].attention
    assert type(attention).from_config(attention.get_config()).head_numbers == [0, 1, 3]
    assert analysis.attention_maps(pruned, "cat")["encoder"][1].heads == [0, 1, 3]
    with pytest.raises(kzoo.InputError, match=r"removed_heads=encoder\.1\.2"):
        kzoo.formats.to_huggingface(pruned, tmp_path / "theirs")


@pytest.mark.parametrize(
    ("heads", "message"),
    [
        (["encoder.2.0"], "no head encoder.2.0"),
        (["cross.0.0"], "no head cross.0.0"),
        (["3"], "A head's name"),
        ([f"encoder.0.{n}" for n in range(4)], "encoder.0 would have none"),
    ],
)
def test_heads_that_cannot_be_removed(make, heads, message):
    with pytest.raises(kzoo.InputError, match=message):
        analysis.remove_heads(make("bert"), heads)


@pytest.mark.slow
def test_importance_is_the_size_of_each_rows_gradient(make):
    model, ids, labels = make("bert"), np.random.randint(5, 20, (3, 6)), np.array([0, 1, 1])
    found = analysis.head_importance(model, [({"token_ids": ids}, labels)], steps=1)

    def losses(head, change):
        kernel = model.backbone.blocks[head.layer].attention.out.kernel
        before = kernel.numpy()
        kernel.assign(before * (1 + change * (np.arange(16) // 4 == head.number))[:, None])
        logits = model(ids)
        kernel.assign(before)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits).numpy()

    expected = [np.abs(losses(head, 0.02) - losses(head, -0.02)).mean() / 0.04 for head in found]
    np.testing.assert_allclose(list(found.values()), expected, rtol=0.02, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["l0", "gradient"])
def test_heads_that_do_nothing_go_first(make, method):
    model, ids = make("bert"), np.random.randint(5, 20, (16, 6))
    idle = some_heads(model)
    silence(model, idle)
    # Answers that differ from row to row, and are not so sure that no head could change them.
    model.logits.kernel.assign(model.logits.kernel * 2 / np.diff(model(ids)).std())
    model.logits.bias.assign_sub(np.mean(model(ids), axis=0))
    weights, batch = toys.weights_of(model), ({"token_ids": ids}, tf.nn.softmax(model(ids)).numpy())
    if method == "gradient":  # there is none where the model's answers are the targets
        batch = batch[0], np.arange(16) % 2
    order = analysis.rank_heads(model, [batch], method=method, remove=3 / 8, steps=200)
    assert set(order[:3]) == set(idle) and len(order) == 6
    toys.assert_same_weights(toys.weights_of(model), weights)
