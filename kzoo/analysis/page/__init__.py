"""A report as one HTML file. `page.js` draws the data that this makes, and sets all text as text."""

import base64
import json
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from kzoo.analysis.plots import draw_survey

_LEVELS = 32_767

Panel = dict[str, Any]  # one view of one part of the model


def render(report: Any) -> str:
    data = {
        "title": report.title,
        "tokens": {name: labels._asdict() for name, labels in report.tokens.items()},
        "left_out": report.left_out,
        "panels": [*_attention(report), *_attribution(report), *_alignment(report), *_single_maps(report)],
        "highlights": _highlights(report.views),
        "influence": report.influence and _influence(report.influence),
        "plots": [x._asdict() | {"png": _base64(x.png)} for x in draw_survey(report.survey)] if report.survey else [],
    }
    page, style, script = (
        resources.files(__name__).joinpath(f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
    )
    # With no "<" in it, nothing in the data can end its element or open a comment.
    return Template(page).substitute(style=style, script=script, data=json.dumps(data).replace("<", "\\u003c"))


def _attention(report: Any) -> list[Panel]:
    def note(dimensions: np.ndarray) -> str:
        least, most = dimensions.min(), dimensions.max()
        if not most:
            return "The null space is empty, so raw and effective attention are the same."
        size = f"{most}" if least == most else f"{least} to {most}, by token"
        return f"The null space has dimension {size}: the weights can move in that many ways to no effect."

    return [
        {
            "view": view,
            "part": kind,
            "queries": "decoder" if kind == "cross" else kind,
            "keys": ["encoder" if kind == "cross" else kind],
            "layers": [
                [
                    _matrix(values, note(dimensions), head)
                    for head, values, dimensions in zip(x.heads, getattr(x, name), x.null_dimensions, strict=True)
                ]
                for x in layers
            ],
        }
        for view, name in (("raw", "weights"), ("effective", "effective"))
        for kind, layers in report.attention.items()
    ]


def _attribution(report: Any) -> list[Panel]:
    def note(fractions: np.ndarray, errors: np.ndarray, own: np.ndarray) -> str:
        error = np.linalg.norm(errors) / np.linalg.norm(fractions)
        accuracy = f"These are estimates, with a standard error of about {error:.0%} of their size."
        accuracy = accuracy if error else "These are exact."
        return f"The median token contributes {np.median(own):.1%} of its own vector. {accuracy}"

    return [
        {
            "view": "attribution",
            "part": stack,
            "queries": stack,
            "keys": list(dict.fromkeys([next(iter(report.attribution)), stack])),
            "layers": [
                [_matrix(x[0], note(*x))] for x in zip(found.shares, found.errors, found.own_share(), strict=True)
            ],
        }
        for stack, found in report.attribution.items()
    ]


def _alignment(report: Any) -> list[Panel]:
    if "cross" not in report.attention:
        return []
    layers = [[_matrix(values, "The mean of this layer's heads.")] for values in report.alignment]
    return [{"view": "alignment", "part": "cross", "queries": "written", "keys": ["encoder"], "layers": layers}]


def _single_maps(report: Any) -> list[Panel]:
    return [
        {"view": name, "part": None, "queries": x.rows, "keys": [x.over], "layers": [[_matrix(x.weights, "")]]}
        for name, x in report.views.items()
        if x.rows
    ]


def _highlights(views: dict[str, Any]) -> list[dict[str, Any]]:
    """Sentences' weights are drawn with their words'."""
    shown = [
        {"view": name, "over": x.over, "weights": x.weights.tolist()}
        for name, x in views.items()
        if not x.rows and name != "sentence_weights"
    ]
    if sentences := views.get("sentence_weights"):
        shown[0] |= {"view": "sentences", "sentences": sentences.sentences.tolist(), "bars": sentences.weights.tolist()}
    return shown


def _matrix(values: np.ndarray, note: str, head: int | None = None) -> dict[str, Any]:
    largest = float(np.abs(values).max()) or 1.0
    levels = np.rint(values / largest * _LEVELS).astype("<i2")
    return {"head": head, "note": note, "largest": largest, "levels": _base64(levels.tobytes())}


def _influence(influence: Any) -> dict[str, Any]:
    return {name: getattr(influence, name) for name in ("explains", "value", "baseline", "gap")} | {
        "scores": influence.scores.tolist()
    }


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
