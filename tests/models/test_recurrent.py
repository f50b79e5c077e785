"""Each recurrent model against its paper's equations. test_generative.py holds their steps to the same numbers."""

import json

import numpy as np
import pytest

import kzoo
from kzoo.data.translation import scoring_batches
from tests import formulas as f
from tests import toys

SOURCE, TARGET = np.array([7, 8, 9, 11, 12, 9, 13, 3]), np.array([2, 20, 5, 14])
PAIR = {"encoder_token_ids": SOURCE[None], "decoder_token_ids": TARGET[None]}


def run(preset, inputs, **settings):
    """The backbone, its table, and its outputs for the first row."""
    model = toys.randomised(toys.backbone(preset, layers=1, **settings), inputs)
    outputs = model(inputs, intermediates=True)
    outputs |= {"logits": model.logits_of(outputs)} if hasattr(model, "logits_of") else {}
    return model, model.token_embedding.embeddings.numpy(), {name: x.numpy()[0] for name, x in outputs.items()}


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def bridged(model, annotations):
    return [np.tanh(f.linear(model.bridge, np.hstack([annotations[-1, :8], annotations[0, 8:]]))), np.zeros(16)]


def test_lstm_lm_and_its_carried_state():
    model, table, found = run("lstm-lm", {"token_ids": SOURCE[None]})
    close(found["logits"], f.linear(model.projection, f.read(model.blocks[0], table[SOURCE])) @ table.T)
    carried = model(SOURCE[None, :5])["carried_state"]
    close(
        model({"token_ids": SOURCE[None, 5:], "carried_state": carried})["sequence_output"][0],
        found["sequence_output"][5:],
    )


def test_sutskever():
    model, table, found = run("sutskever", PAIR)
    vector = f.states(model.encoder_blocks[0], table[SOURCE[::-1]])[-1]
    close(found["logits"], f.linear(model.projection, f.read(model.decoder_blocks[0], table[TARGET], vector)) @ table.T)


def test_bahdanau():
    model, table, found = run("bahdanau", PAIR)
    h = f.read_both_ways(model.encoder_blocks[0], table[SOURCE])
    s = bridged(model, h)
    for at, y in enumerate(table[TARGET]):
        alpha = f.softmax(f.additive(model.attention.score, s[0], h))
        s = f.cell(model.decoder_blocks[0], np.hstack([y, alpha @ h]), s)
        t = f.linear(model.maxout, np.hstack([s[0], y, alpha @ h])).reshape(2, -1).max(axis=0)
        close(found["alignment"][at], alpha)
        close(found["logits"][at], table @ t)


def test_luong():
    model, table, found = run("luong", PAIR)
    h = f.read_both_ways(model.encoder_blocks[0], table[SOURCE])
    s, attentional = bridged(model, h), np.zeros(16)
    for at, y in enumerate(table[TARGET]):
        s = f.cell(model.decoder_blocks[0], np.hstack([y, attentional]), s)
        a = f.softmax(f.linear(model.attention.score.key, h) @ s[0])
        attentional = np.tanh(f.linear(model.join, np.hstack([a @ h, s[0]])))
        close(found["alignment"][at], a)
        close(found["logits"][at], table @ f.linear(model.projection, attentional))


def test_pointer_generator():
    places, size = np.array([-1, -1, 2, -1, 4, 2, -1, -1]), len(toys.VOCABULARY)
    model, table, found = run("pointer-generator", PAIR | {"encoder_copy_places": places[None]}, coverage_weight=0.5)
    h = f.read_both_ways(model.encoder_blocks[0], table[SOURCE])
    s, context, coverage = bridged(model, h), np.zeros(16), np.zeros(8)
    for at, x in enumerate(table[TARGET]):
        s = f.cell(model.decoder_blocks[0], np.hstack([x, context]), s)
        a = f.softmax(f.additive(model.attention.score, s[0], h, coverage))
        context = a @ h
        p_gen = f.sigmoid(f.linear(model.copier.logits, np.hstack([s[0], context, x])))
        p = np.pad(p_gen * f.softmax(table @ f.linear(model.projection, np.hstack([s[0], context]))), (0, 8))
        np.add.at(p, [7, 8, size + 2, 11, size + 4, size + 2, 13, 3], (1 - p_gen) * a)
        close(np.exp(found["logits"][at]), p)
        close(found["losses.coverage"][at], 0.5 * np.minimum(a, coverage).sum())
        coverage += a


@pytest.mark.parametrize(("most", "cuts"), [(4, [3, 6]), (2, [6])])
def test_hran(most, cuts):
    model, table, found = run("hran", PAIR, boundary_ids="9", max_turns=most)
    turns = [f.read_both_ways(model.encoder_blocks[0], table[ids]) for ids in np.split(SOURCE, cuts)]
    s = bridged(model, turns[-1])
    for at, y in enumerate(table[TARGET]):
        states, alphas = [[np.zeros(16)]], []
        for h in reversed(turns):
            alphas.append(f.softmax(f.additive(model.word_attention.score, np.hstack([s[0], states[-1][0]]), h)))
            states.append(f.cell(model.turn_reader, alphas[-1] @ h, states[-1]))
        vectors = np.array([state[0] for state in states[1:]])
        beta = f.softmax(f.additive(model.turn_attention.score, s[0], vectors))
        s = f.cell(model.decoder_blocks[0], np.hstack([y, beta @ vectors]), s)
        close(found["word_weights"][at], np.hstack(alphas[::-1]))
        close(found["turn_weights"][at], np.repeat(beta[::-1], list(map(len, turns))))
        close(found["logits"][at], table @ f.linear(model.projection, np.hstack([s[0], beta @ vectors, y])))


def test_bilstm_attention():
    model, table, found = run("bilstm-attention", {"token_ids": SOURCE[None]})
    h = f.read_both_ways(model.blocks[0], table[SOURCE])
    close(found["word_weights"], f.pooling_weights(model.pooling, h))
    close(found["pooled_output"], found["word_weights"] @ h)


@pytest.mark.parametrize(("most", "cuts"), [(4, [3, 6]), (2, [3])])
def test_han(most, cuts):
    model, table, found = run("han", {"token_ids": SOURCE[None]}, boundary_ids="9", max_sentences=most)
    words = [f.read_both_ways(model.blocks[0], table[ids]) for ids in np.split(SOURCE, cuts)]
    alphas = [f.pooling_weights(model.word_pooling, h) for h in words]
    h = f.read_both_ways(model.sentence_reader, np.array([a @ h for a, h in zip(alphas, words, strict=True)]))
    weights = f.pooling_weights(model.sentence_pooling, h)
    close(found["word_weights"], np.hstack(alphas))
    close(found["sentence_weights"], np.repeat(weights, list(map(len, words))))
    close(found["pooled_output"], weights @ h)


def test_a_task_tells_han_where_sentences_end():
    tokenizer = kzoo.tokenizers.Words.train(["Good. Really?! Yes\n3.5 no"])
    model = kzoo.tasks.Classifier(toys.backbone("han"), tokenizer, ["a", "b"])
    numbers = model.backbone(tokenizer.pack(["Good. Really?! Yes\n3.5 no."], seq_len=12), intermediates=True)[
        "sentence_ids"
    ]
    assert numbers.numpy().tolist() == [[0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 3, 3]]


def test_esim():
    model, table, found = run(
        "esim", {"token_ids": SOURCE[None], "segment_ids": (np.arange(8) > 4)[None].astype("int32")}
    )
    a, b = (f.read_both_ways(model.blocks[0], table[ids]) for ids in np.split(SOURCE, [5]))
    pooled = []
    for own, other in ((a, b), (b, a)):
        aligned = f.softmax(own @ other.T) @ other
        m = np.maximum(f.linear(model.comparison, np.hstack([own, aligned, own - aligned, own * aligned])), 0)
        v = f.read_both_ways(model.composition, m)
        pooled += [v.mean(axis=0), v.max(axis=0)]
    close(found["pair_alignment"][:5, 5:], f.softmax(a @ b.T))
    close(found["pooled_output"], np.tanh(f.linear(model.pooler, np.hstack(pooled))))


def test_what_cannot_work_is_refused(tokenizer):
    with pytest.raises(kzoo.InputError, match="line break"):
        kzoo.tasks.Seq2Seq(toys.backbone("hran"), tokenizer)
    with pytest.raises(kzoo.InputError, match="second text"):
        unmarked = kzoo.tokenizers.WordPiece(toys.VOCABULARY, conventions={"marks_segments": False})
        kzoo.tasks.Classifier(toys.backbone("esim"), unmarked, ["a", "b"])
    with pytest.raises(kzoo.InputError, match="boundary_ids"):
        toys.backbone("han", boundary_ids=". !")
    with pytest.raises(kzoo.InputError, match="label_smoothing"):
        toys.backbone("pointer-generator", label_smoothing=0.1)


@pytest.mark.slow
def test_a_dialogue_that_is_too_long_keeps_its_newest_turns():
    model = kzoo.tasks.Seq2Seq(
        toys.backbone("bahdanau", layers=1), kzoo.tokenizers.Words(list("\nabc")), seq_len=5, turns=3
    )
    long, short = model.infer(["c c c\na b\nb", "a b\nb"], max_new_tokens=2)
    assert long == pytest.approx(short)
    inputs = next(iter(model.scoring_batches([("c c c\na b\nb", "a")], 1)))[0]
    assert model.tokenizer.decode(inputs["encoder_token_ids"]) == ["a b\nb </s>"]


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "kept"), [("bahdanau", ["a b", "b"]), ("pointer-generator", ["c c c", "a b", "b"])])
def test_keras_scores_the_part_of_a_dialogue_that_the_model_answers(preset, kept, tmp_path):
    tokenizer, options = kzoo.tokenizers.Words(list("\nabc")), kzoo.io.ReadOptions(turns=3)
    (tmp_path / "talks.txt").write_text("a __eou__ b __eou__\n" * 2)
    turns = [{"role": "user", "content": x} for x in ("c c c", "a b", "b")] + [{"role": "assistant", "content": "a"}]
    (tmp_path / "long.jsonl").write_text(json.dumps({"messages": turns}))
    train, valid = (
        kzoo.data.translation(kzoo.io.ParallelText(tmp_path / name, options=options), tokenizer, seq_len=5, training=x)
        for name, x in (("talks.txt", True), ("long.jsonl", False))
    )
    model = kzoo.tasks.Seq2Seq(toys.backbone(preset, layers=1), tokenizer)
    model.compile(jit_compile=False)
    validated = model.fit(train, validation_data=valid, verbose=0).history["val_loss"]
    expected = scoring_batches([("\n".join(kept), "a")], tokenizer, 5, 1)
    assert validated == pytest.approx([model.evaluate(expected, verbose=0, return_dict=True)["loss"]])
    np.testing.assert_array_equal(model.predict(valid, verbose=0), model.predict(expected, verbose=0))


def test_a_cpu_with_bfloat16_trains_them_in_float32(monkeypatch):
    monkeypatch.setattr("kzoo.training.precision.cpu_features", lambda: {"avx512_bf16"})
    for name, expected in (("lstm-lm", "float32"), ("gpt2", "mixed_bfloat16")):
        (model := toys.generator(name, layers=1)).compile()
        assert model.precision == expected
