"""A classifier's results, as text for a person."""

from typing import Any

_WIDEST_MATRIX = 20


def report(results: dict[str, Any], metric: str) -> str:
    numbers = {name: value for name, value in results.items() if isinstance(value, float)}
    title = f"The best weights by {metric} (step {results['step']:,}), on {results['rows']:,} validation rows:"
    sections = [title + "\n" + _table([[name, f"{value:.4f}"] for name, value in numbers.items()])]
    if by_class := results.get("by_class"):
        rows = [
            [_shown(label), *(f"{row[name]:.3f}" for name in ("precision", "recall", "f1")), f"{row['rows']:,}"]
            for label, row in by_class.items()
        ]
        sections.append(_table([["", "precision", "recall", "f1", "rows"], *rows]))
        if (matrix := results.get("confusion_matrix")) and len(matrix) <= _WIDEST_MATRIX:
            labels = [_shown(label) for label in by_class]
            rows = [[label, *map(str, row)] for label, row in zip(labels, matrix, strict=True)]
            sections.append(
                "Confusion matrix (a row is a true label, a column a predicted one):\n" + _table([["", *labels], *rows])
            )
        elif matrix:
            sections.append("The confusion matrix is in results.json.")
    if seeds := results.get("seeds"):
        rows = [[name, f"{value['mean']:.4f} ± {value['std']:.4f}"] for name, value in seeds.items()]
        title = f"Mean ± standard deviation of {len(seeds[metric]['values'])} seeds (above: seed {results['seed']}):"
        sections.append(title + "\n" + _table(rows))
    return "\n\n".join(sections)


def _shown(label: str) -> str:
    return label if label.isprintable() else repr(label)


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  "
        + "  ".join([row[0].ljust(widths[0]), *(cell.rjust(w) for cell, w in zip(row[1:], widths[1:], strict=True))])
        for row in rows
    )
