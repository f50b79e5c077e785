import keras
import numpy as np
import pytest

from kzoo.training import Averaging, Checkpoint, Trainable


def fit(folder, epochs):
    x = keras.Input((1,))
    model = Trainable(x, keras.layers.Dense(1, kernel_initializer="zeros")(x))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    averaging, seen = Averaging(3, every=2), {}
    record = keras.callbacks.LambdaCallback(
        on_batch_end=lambda *_, logs: seen.update({model.run.step: model.get_weights()})
    )

    def run(stop_at=None):
        stop = keras.callbacks.LambdaCallback(
            on_batch_end=lambda *_, logs: setattr(model, "stop_training", model.run.step == stop_at)
        )
        callbacks = [averaging, record, stop, Checkpoint(folder)]
        model.fit(np.ones((10, 1)), np.ones(10), batch_size=1, epochs=epochs, callbacks=callbacks, verbose=0)
        return model, averaging, seen

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("epochs", "steps"), [(1, [6, 8, 10]), (2, [16, 18, 20])])
def test_the_mean_spans_a_resume_and_follows_a_longer_budget(tmp_path, epochs, steps):
    before = fit(tmp_path, 1)(stop_at=9)[2]
    model, averaging, after = fit(tmp_path, epochs)()
    assert averaging.steps == steps and averaging.apply()
    for index, weight in enumerate(model.get_weights()):
        np.testing.assert_allclose(weight, np.mean([(before | after)[step][index] for step in steps], 0), rtol=1e-6)
