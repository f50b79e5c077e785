import numpy as np
import pytest

from kzoo.training import scores


def test_class_scores_by_hand():
    targets, chosen = np.array([0, 0, 0, 1, 1]), np.array([0, 0, 1, 1, 0])
    found = scores.class_scores(targets, np.eye(3)[chosen] * 0.7 + 0.1, ["a", "b", "absent"])
    assert found["confusion_matrix"] == [[2, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert found["by_class"]["a"] == pytest.approx({"precision": 2 / 3, "recall": 2 / 3, "f1": 2 / 3, "rows": 3})
    expected = {"loss": -(3 * np.log(0.8) + 2 * np.log(0.1)) / 5, "accuracy": 0.6, "f1": 7 / 12, "matthews": 1 / 6}
    assert {name: found[name] for name in scores.METRICS["label"]} == pytest.approx(expected)


def test_multi_label_scores_by_hand():
    found = scores.multi_label_scores(np.array([[1, 0], [1, 1]]), np.array([[0.9, 0.1], [0.9, 0.1]]), "ab")
    expected = {
        "loss": -(3 * np.log(0.9) + np.log(0.1)) / 2,
        "accuracy": 0.5,
        "f1": 0.5,
        "micro_f1": 0.8,
        "matthews": 3**-0.5,
    }
    assert {name: found[name] for name in scores.METRICS["labels"]} == pytest.approx(expected)


def test_regression_scores_by_hand():
    targets, predictions = np.array([1.0, 2, 3]), np.array([1.0, 2, 6])
    expected = {"loss": 0.75, "pearson": 5 / 28**0.5, "spearman": 1, "mse": 3, "mae": 1}
    assert scores.regression_scores(targets, predictions, scale=2) == pytest.approx(expected)
    assert scores.regression_scores(targets, np.ones(3))["pearson"] == 0
