"""Run by test_keras_hub.py, with a Keras that KerasHub imports on."""

import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf

import kzoo
from kzoo.formats import from_keras_hub, to_keras_hub
from tests import toys
from tests.training import test_optimizers

keras.utils.set_random_seed(0)
IDS, TEXTS = np.array([[2, 7, 9, 11, 3]]), ["The cats eat", "a playing dog eats bones ."]
bert = toys.randomised(
    kzoo.tasks.Classifier(toys.backbone("bert-mini"), toys.make_tokenizer(), ["a", "b"], seq_len=12), IDS
)
theirs = to_keras_hub(bert)
inputs = theirs.preprocessor(TEXTS)
np.testing.assert_allclose(theirs(inputs), bert(bert.tokenizer.pack(TEXTS, seq_len=12)), atol=1e-4)
back = from_keras_hub(theirs, ["a", "b"])
toys.assert_same_weights(toys.weights_of(back), toys.weights_of(bert))
assert back.tokenizer.fingerprint() == bert.tokenizer.fingerprint() and back.backbone.config.activation == "gelu"

theirs = keras_hub.models.BertMaskedLM(keras_hub.models.BertBackbone(30, 2, 2, 8, 12, max_sequence_length=12))
theirs.set_weights([0.4 * toys.normal(*weight.shape) for weight in theirs.weights])
inputs |= {"mask_positions": tf.constant([[1], [3]])}
ours = from_keras_hub(theirs)
np.testing.assert_allclose(ours(inputs), theirs(inputs), atol=1e-4)  # the norm in its head has another epsilon
np.testing.assert_allclose(to_keras_hub(ours)(inputs), theirs(inputs), atol=1e-6)

# With small activations in the head, its epsilon decides the logits.
theirs.masked_lm_head._intermediate_dense.set_weights([1e-3 * toys.normal(8, 8), np.zeros(8)])
expected = theirs(inputs)
np.testing.assert_array_equal(to_keras_hub(from_keras_hub(theirs))(inputs), expected)
np.testing.assert_array_equal(theirs(inputs), expected)
ours = kzoo.tasks.MaskedLM(toys.backbone("bert-mini"), toys.make_tokenizer())
ours.transform.dense.kernel.assign(1e-2 * ours.transform.dense.kernel)
np.testing.assert_allclose(to_keras_hub(ours)(inputs), ours(inputs), atol=1e-5)

tokenizer = kzoo.tokenizers.ByteLevelBPE.train(toys.documents(5), 270)
gpt = toys.randomised(kzoo.tasks.CausalLM(toys.backbone("gpt2", vocab_size=270), tokenizer), IDS)
theirs = to_keras_hub(gpt)
assert [list(map(int, row)) for row in theirs.preprocessor.tokenizer(TEXTS)] == tokenizer.encode(TEXTS)
np.testing.assert_allclose(theirs({"token_ids": IDS, "padding_mask": IDS > 0}), gpt(IDS), atol=1e-4)
assert from_keras_hub(theirs).tokenizer.fingerprint() == tokenizer.fingerprint()
toys.assert_same_weights(toys.weights_of(from_keras_hub(theirs.backbone)), toys.weights_of(gpt.backbone))

for backbone, message in (
    (toys.backbone(), "not a ModernBert"),
    (toys.backbone("gpt2", activation="relu"), "activation=relu"),
):
    with pytest.raises(kzoo.InputError, match=message):
        to_keras_hub(backbone)

# This is the one place that runs Keras 3.15, which leaves weights out of the decay by other names.
test_optimizers.test_ten_steps_follow_the_formula("adamw")
