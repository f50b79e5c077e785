import keras
import numpy as np
import pytest
import tensorflow as tf

import kzoo
from kzoo.training.terms import smoothed_class_terms
from tests import toys

PROMPTS = ["the cat eats", "", "a", "the dog eats bones . the cow"]
WINDOW = 16


def writer(name, **options):
    keras.utils.set_random_seed(1)
    model = toys.generator(name, layers=1, **options)
    model.set_weights([0.7 * toys.normal(*weight.shape) for weight in model.weights])
    return model


@pytest.fixture(scope="module")
def lm():
    model = writer("gpt2", max_length=WINDOW)
    assert model.seq_len == WINDOW
    return model


@pytest.fixture(scope="module")
def translator():
    return writer("transformer")


def spelled(tokenizer, ids):
    return tokenizer.decode([id for id in ids if id not in tokenizer.special_ids])


@pytest.mark.slow
def test_a_language_model_writes_what_uncached_greedy_search_does_past_its_length_too(lm, caplog):
    tokenizer, expected = lm.tokenizer, []
    call = tf.function(lm, input_signature=[tf.TensorSpec([1, None], tf.int32)], autograph=False)
    for prompt in PROMPTS:
        seen, new = tokenizer.encode(prompt)[-WINDOW:] or [tokenizer.end_id], []
        while len(new) < 25 and tokenizer.end_id not in new:
            new.append(int(np.argmax(call([seen])[0, -1])))
            seen = [*(seen[WINDOW // 4 :] if len(seen) == WINDOW else seen), new[-1]]
        expected.append(spelled(tokenizer, new))
    assert max(map(len, expected)) > WINDOW
    assert lm.generate(PROMPTS, max_new_tokens=25) == lm.generate(PROMPTS, 25, batch_size=1) == expected
    assert [lm.generate(prompt, 25) for prompt in PROMPTS] == expected  # one text alone is compiled
    assert "1 of 4 texts are longer than the model's 16 tokens" in caplog.text


@pytest.mark.slow
def test_a_window_may_be_shorter_than_the_room_that_a_cache_takes():
    model = writer("gpt2", max_length=8)
    first = model.generate("a", 7, min_new_tokens=7, banned_ids=model.tokenizer.special_ids)
    text = model.generate("a", 20, min_new_tokens=20, banned_ids=model.tokenizer.special_ids)
    assert len(text) == 20 and text.startswith(first)


@pytest.mark.slow
def test_a_translators_beams_carry_the_scores_that_it_gives_their_texts(translator):
    tokenizer = translator.tokenizer
    options = kzoo.decoding.Options(beams=3, n_best=3, max_new_tokens=6, length_penalty=0.6)
    found = translator.search(tokenizer(PROMPTS), options)
    for prompt, texts, scores in zip(PROMPTS, found["token_ids"].numpy(), found["scores"].numpy(), strict=True):
        for text, score in zip(texts, scores, strict=True):
            target = [*text[text >= 0], tokenizer.end_id][:6]
            inputs = {
                "encoder_token_ids": np.array([[*tokenizer.encode(prompt), tokenizer.end_id]]),
                "decoder_token_ids": np.array([[tokenizer.start_id, *target[:-1]]]),
            }
            total = tf.nn.log_softmax(translator(inputs))[0].numpy()[range(len(target)), target].sum()
            assert score == pytest.approx(total / ((5 + len(target)) / 6) ** 0.6, abs=1e-3)

    results = translator.infer(PROMPTS, beams=3, n_best=3, max_new_tokens=6, length_penalty=0.6)
    np.testing.assert_allclose([[x["score"] for x in row["hypotheses"]] for row in results], found["scores"], atol=1e-3)
    assert [row["text"] for row in results] == [spelled(tokenizer, x[x >= 0]) for x in found["token_ids"][:, 0].numpy()]


def test_stored_settings_are_the_defaults(translator, monkeypatch):
    asked = translator.generate(PROMPTS, beams=3, n_best=3, max_new_tokens=6, length_penalty=0.6)
    monkeypatch.setattr(translator, "decoding", {"beams": 3, "n_best": 3, "max_new_tokens": 6, "length_penalty": 0.6})
    assert translator.generate(PROMPTS) == asked and len(asked[0]) == 3
    assert translator.generate(PROMPTS[0]) == asked[0] and translator.generate([]) == []


@pytest.mark.slow
def test_sampling_is_seeded_by_row_and_no_new_value_is_a_new_trace(lm):
    first = lm.generate(["a", "a", "the"], 20, temperature=5, seed=1)
    assert lm.generate("a", 20, temperature=5, seed=1) == first[0]
    traces = len(lm._traces.functions)
    assert first[0] != first[1]
    assert lm.generate(["the cat", "the", "a"], 20, temperature=5, seed=1)[1:] == [first[2], first[0]]
    assert lm.generate("a", 20, temperature=5, seed=2) != first[0]
    assert lm.generate("a", 40, temperature=4) != lm.generate("a", 40, temperature=4)
    assert len(lm._traces.functions) == traces


@pytest.mark.slow
def test_text_streams_in_whole_characters():
    tokenizer = kzoo.tokenizers.ByteLevelBPE.train(["é"], 257)
    model = kzoo.tasks.CausalLM(toys.backbone("gpt-nano", layers=1, vocab_size=257), tokenizer)
    pieces = []
    text = model.generate("a", 150, temperature=1, seed=0, on_text=pieces.append)
    assert "".join(pieces) == text and len(pieces) > 10 and any(0x80 <= ord(c) < 0x800 for c in text)


def test_label_smoothing_adds_up_to_the_smoothed_cross_entropy():
    logits, targets, weights = toys.normal(5, 7), np.array([0, 3, 6, 2, 2]), np.array([1, 1, 0, 2, 1.0])
    loss, _, added = smoothed_class_terms(tf.constant(targets), tf.constant(logits), weights, 0.1)
    smoothed = keras.losses.categorical_crossentropy(np.eye(7)[targets], logits, True, label_smoothing=0.1)
    assert float(loss[0] + added[0]) == pytest.approx(smoothed.numpy() @ weights, abs=1e-5)


def test_the_papers_presets_follow_its_schedule():
    model = kzoo.tasks.Seq2Seq(toys.backbone("transformer-base"))
    model.compile()
    optimizer = model.optimizer
    assert (optimizer.beta_1, optimizer.beta_2, optimizer.epsilon, optimizer.weight_decay) == (0.9, 0.98, 1e-9, 0)
    for step in (1, 2000, 4000, 100_000):
        rate = float(optimizer.learning_rate.numpy()) * model.schedule(step - 1, 100_000)
        assert rate == pytest.approx(16**-0.5 * min(step**-0.5, step * 4000**-1.5))


def test_parts_that_do_not_go_together_are_refused(lm, tokenizer, corpus_file):
    with pytest.raises(kzoo.InputError, match=r"cannot use a Gpt2 backbone.*bert-base"):
        kzoo.tasks.MaskedLM(lm.backbone)
    with pytest.raises(kzoo.InputError, match="no mask token"):
        kzoo.tasks.MaskedLM(toys.backbone(vocab_size=40), lm.tokenizer)
    with pytest.raises(kzoo.InputError, match=r"kzoo\.data\.causal_lm"):
        lm.evaluate(kzoo.data.masked_lm(corpus_file, tokenizer, training=False))
    with pytest.raises(kzoo.InputError, match="one text in each example"):
        lm.infer(["a"], ["b"])


@pytest.mark.slow
def test_a_long_text_avoids_the_last_positions_of_a_model_from_elsewhere():
    """Its last position is spoilt, as DistilGPT-2's are. A text that fits is still read whole."""
    model = toys.generator("gpt2", layers=1, max_length=32, published=True, init_std=0.5)
    table, prompts = model.backbone.position_embedding.embeddings, ["a cat sat " * 5, "the dog bit a cat " + "ab" * 6]
    expected = model.infer(prompts, max_new_tokens=40, temperature=0, min_new_tokens=40)
    whole = model.infer(["abcd" * 7 + "abc"] * 2, max_new_tokens=1, temperature=0, min_new_tokens=1)[0]
    table.assign(tf.tensor_scatter_nd_update(table.value, [[31]], [np.full(16, 1e3) * (-1) ** np.arange(16)]))
    assert model.infer(prompts, max_new_tokens=40, temperature=0, min_new_tokens=40) == expected
    logits = model(np.array([model.tokenizer.encode("abcd" * 7 + "abc")]))[0, -1].numpy()
    logits[model.tokenizer.end_id] = -np.inf
    assert whole["text"] == model.tokenizer.decode([logits.argmax()])
