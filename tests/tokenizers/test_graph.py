"""The tokenizer in Keras models, graphs and SavedModels, and on rows that a server may be sent."""

import keras
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st

from kzoo.tokenizers import WordPiece

TEXTS = ["The cat, playing.", "", "Café [MASK]"]
STRINGS = tf.TensorSpec([None], tf.string)

# Two of the TensorFlow Text ops that the stock TensorFlow Serving links.
TEXT_OPS = {"FastWordpieceTokenizeWithOffsets", "NormalizeUTF8"}


@keras.saving.register_keras_serializable(package="kzoo_tests")
class TokenCounter(keras.Model):
    def __init__(self, tokenizer, **kwargs):
        super().__init__(**kwargs)
        self.tokenizer = tokenizer

    def build(self, input_shape):
        """There are no weights."""

    def call(self, texts):
        return self.tokenizer(texts).row_lengths()

    def get_config(self):
        return {"tokenizer": keras.saving.serialize_keras_object(self.tokenizer)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["tokenizer"]))


@pytest.fixture(scope="module")
def traced(vocabulary):
    return WordPiece(vocabulary)


def test_call(tokenizer):
    ids = tokenizer(tf.constant(TEXTS))
    assert ids.dtype == tf.int32
    assert ids.to_list() == tokenizer(TEXTS).to_list() == tokenizer.encode(TEXTS)
    assert tokenizer(tf.constant(TEXTS)[:, None]).to_list() == ids.to_list()
    assert tokenizer(TEXTS[0]).numpy().tolist() == ids.to_list()[0]
    assert tokenizer(tf.constant([], tf.string)).to_list() == []
    assert tokenizer.weights == []


def test_first_use_in_one_graph_does_not_spoil_the_next(tokenizer, traced):
    texts, expected = tf.data.Dataset.from_tensor_slices(TEXTS), traced.encode(TEXTS)
    assert [row.numpy().tolist() for row in texts.map(tokenizer)] == expected
    assert tf.function(tokenizer, input_signature=[STRINGS])(TEXTS).to_list() == expected
    assert tokenizer(TEXTS).to_list() == expected


def test_pack_in_a_dataset(tokenizer):
    texts = tf.data.Dataset.from_tensor_slices((TEXTS, TEXTS[::-1]))
    expected = tokenizer.pack(TEXTS, TEXTS[::-1], seq_len=9)

    def pack(text, pair):
        return tokenizer.pack(text, pair, seq_len=9)

    for dataset in (texts.map(pack).batch(3), texts.batch(3).map(pack)):
        for key, value in dataset.get_single_element().items():
            assert dataset.element_spec[key].shape.as_list() == [None, 9]
            assert value.numpy().tolist() == expected[key].numpy().tolist()


def test_pack_ids_to_a_length_found_in_the_graph(tokenizer):
    @tf.function(input_signature=[STRINGS], autograph=False)
    def pack(texts):
        ids = tokenizer(texts)
        return tokenizer.pack_ids(ids, seq_len=tf.reduce_max(ids.row_lengths()) + 2)["token_ids"]

    assert tokenizer.decode(pack(["the cat", ""])) == ["[CLS] the cat [SEP]", "[CLS] [SEP] [PAD] [PAD]"]


def test_under_a_strategy(vocabulary, traced):
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        tokenizer = WordPiece(vocabulary)
    ids = tf.function(lambda texts: strategy.run(tokenizer, (texts,)), autograph=False)(tf.constant(TEXTS))
    assert ids.to_list() == traced.encode(TEXTS)


def test_keras_saving(vocabulary, tmp_path):
    tokenizer = WordPiece(vocabulary, lowercase=False)
    model = TokenCounter(tokenizer)
    counts = model(tf.constant(TEXTS)).numpy().tolist()
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.tokenizer.fingerprint() == tokenizer.fingerprint()
    assert loaded.predict(tf.constant(TEXTS), verbose=0).tolist() == counts


def test_functional_model(tokenizer):
    texts = keras.Input((), dtype="string")
    assert keras.Model(texts, tokenizer(texts))(tf.constant(TEXTS)).to_list() == tokenizer.encode(TEXTS)


def test_saved_model_runs_in_a_session_with_servable_ops(tokenizer, tmp_path):
    module = tf.Module()
    module.tokenizer = tokenizer
    serve = tf.function(lambda text: tokenizer.pack(text, text, seq_len=12), input_signature=[STRINGS])
    tf.saved_model.save(module, tmp_path, signatures=serve)
    expected = serve(TEXTS)["token_ids"].numpy().tolist()

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        saved = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        signature = saved.signature_def["serving_default"]
        ids = session.run(signature.outputs["token_ids"].name, {signature.inputs["text"].name: TEXTS})
    assert ids.tolist() == expected

    functions = saved.graph_def.library.function
    ops = {node.op for nodes in [saved.graph_def.node, *(f.node_def for f in functions)] for node in nodes}
    assert ops - set(dir(tf.raw_ops)) == TEXT_OPS
    assert not [op for op in ops if any(part in op for part in ("PyFunc", "Table", "Assert"))]


@given(st.lists(st.binary(max_size=12) | st.text(max_size=6).map(lambda text: text.encode()[:-1]), max_size=6))
@example([b"a\xe2\x82", b"\xacb", b"\xc3\x00\xa9", b"\xed\xa0\x80c", b"\xf0\x9f[MASK]", b"\xc0\x81mask", b"a\x00b"])
def test_invalid_bytes_are_dropped_and_touch_no_other_row(traced, rows):
    assert traced.encode(rows) == [traced.encode(row.decode(errors="replace")) for row in rows]


def test_lone_surrogate(traced):
    assert traced.encode("c\ud800at") == traced.encode("cat")


def test_huge_rows(traced):
    cat, unknown = traced.token_to_id("cat"), traced.unknown_id
    size = 1 << 18
    rows, expected = zip(
        ("cat " * size, [cat] * size),
        ("play" * size, [unknown]),
        ("яя" * size, [unknown]),
        ("cat" + "\u0301\u0316" * size, [cat]),  # accents that NFD has to reorder
        ("\x00" * size, []),
        ("cat", [cat]),
        strict=True,
    )
    assert traced.encode(rows) == list(expected)
    assert traced.pack(rows, rows, seq_len=8)["token_ids"].shape == (6, 8)
