"""A classifier's results, as text for a person."""

import logging
from typing import Any

log = logging.getLogger("kzoo")

_WIDEST_MATRIX, _MOST_LABELS = 20, 50
_SHOWN = 10  # entries of a list that is too long to print


def report(results: dict[str, Any], metric: str) -> str:
    numbers = {name: value for name, value in results.items() if isinstance(value, float)}
    title = f"The best weights by {metric} (step {results['step']:,}), on {results['rows']:,} validation examples:"
    sections = [title + "\n" + _table([[name, f"{value:.4f}"] for name, value in numbers.items()])]
    if by_class := results.get("by_class"):
        sections.append(_by_class(by_class))
        if results.get("confusion_matrix") and len(by_class) <= _WIDEST_MATRIX:
            sections.append(_matrix(results["confusion_matrix"], list(by_class)))
        elif confusions := results.get("confusions"):
            sections.append(_confusions(confusions))
    if seeds := results.get("seeds"):
        rows = [[name, f"{value['mean']:.4f} ± {value['std']:.4f}"] for name, value in seeds.items()]
        title = f"Mean ± standard deviation of {len(seeds[metric]['values'])} seeds (above: seed {results['seed']}):"
        sections.append(title + "\n" + _table(rows))
    return "\n\n".join(sections)


def warn_of_one_label(results: dict[str, Any]) -> None:
    """Warns if a classifier or a tagger predicts one label or none, although the data has more."""
    by_class = results.get("by_class", {})
    predicted = [label for label, entry in by_class.items() if entry["predicted"]]
    occurring = sum(entry["rows"] > 0 for entry in by_class.values())
    if len(predicted) < min(2, occurring):
        log.warning(
            "The model predicts %s on this data, which has %s. It may need more training, another --learning_rate or, "
            "if a classifier's labels are unbalanced, --class_weights=balanced.",
            f"only the label {predicted[0]!r}" if predicted else "no label at all",
            "1 label" if occurring == 1 else f"{occurring:,} labels",
        )


def _by_class(by_class: dict[str, dict[str, Any]]) -> str:
    labels, title = list(by_class), ""
    if len(labels) > _MOST_LABELS:
        labels = [label for label in labels if by_class[label]["rows"]]
        labels = sorted(labels, key=lambda label: (by_class[label]["f1"], -by_class[label]["rows"]))[:_SHOWN]
        title = f"The labels with the lowest F1 (results.json has all {len(by_class):,}):\n"
    names = "precision", "recall", "f1"
    rows = [[_shown(x), *(f"{by_class[x][name]:.3f}" for name in names), f"{by_class[x]['rows']:,}"] for x in labels]
    return title + _table([["", *names, "examples"], *rows])


def _matrix(matrix: list[list[int]], labels: list[str]) -> str:
    labels = [_shown(label) for label in labels]
    rows = [[label, *map(str, row)] for label, row in zip(labels, matrix, strict=True)]
    return "Confusion matrix (a row is a true label, a column a predicted one):\n" + _table([["", *labels], *rows])


def _confusions(confusions: list[dict[str, Any]]) -> str:
    rows = [[_shown(x["label"]), _shown(x["predicted"]), f"{x['rows']:,}"] for x in confusions[:_SHOWN]]
    return "The commonest confusions:\n" + _table([["true label", "predicted", "examples"], *rows])


def _shown(label: str) -> str:
    return label if label.isprintable() else repr(label)


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  "
        + "  ".join([row[0].ljust(widths[0]), *(cell.rjust(w) for cell, w in zip(row[1:], widths[1:], strict=True))])
        for row in rows
    )
