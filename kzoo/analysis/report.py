"""Everything about one text, as arrays and as a page."""

import dataclasses
import html
import io
import os
from typing import Any

import numpy as np

from kzoo.analysis.attribution import Attribution, attribute
from kzoo.analysis.influence import STEPS, Influence, integrate
from kzoo.analysis.maps import AttentionMap, maps_of
from kzoo.analysis.page import render
from kzoo.analysis.reading import Labels, first_stack, intermediates, label_tokens, read, require_text_model
from kzoo.analysis.survey import Survey
from kzoo.analysis.views import View, views_of
from kzoo.io.storage.manifest import refuse_to_replace
from kzoo.io.storage.writing import is_local, is_plain_file, starts_like, write_file
from kzoo.tasks import Task

MAX_TOKENS, PROBES = 128, 2
# How a file that may be replaced starts: as an earlier page, as earlier arrays, or not at all.
_REPLACEABLE = rb"<!doctype html>\n.{0,400}<title>Attention report</title>|PK\x03\x04.{26}[a-z_]+\.tokens\.npy|\Z"


@dataclasses.dataclass(eq=False, repr=False)
class Report:
    """As the last value of a notebook's cell, it shows its page."""

    title: str
    tokens: dict[str, Labels]  # by stack; a translator also has "written", what each position of its decoder predicts
    left_out: int  # how many tokens were cut
    attention: dict[str, list[AttentionMap]]
    attribution: dict[str, Attribution]  # empty with no probes
    influence: Influence | None  # None for a MaskedLM's text that has no mask
    survey: Survey | None = None
    views: dict[str, View] = dataclasses.field(default_factory=dict)  # of a recurrent model, or attention pooling

    @property
    def alignment(self) -> np.ndarray | None:
        """A translator's attention to the source, as the mean of each layer's heads: [layers, target, source]."""
        if "alignment" in self.views:
            return self.views["alignment"].weights[None]
        cross = self.attention.get("cross")
        return np.stack([layer.weights.mean(axis=0) for layer in cross]) if cross else None

    def arrays(self) -> dict[str, np.ndarray]:
        """All that the page draws, under names such as `encoder.3.effective`."""
        arrays: dict[str, Any] = {f"{name}.tokens": labels.pieces for name, labels in self.tokens.items()}
        for kind, layers in self.attention.items():
            for name in ("heads", "weights", "effective", "null_dimensions"):
                arrays |= {f"{kind}.{at}.{name}": getattr(layer, name) for at, layer in enumerate(layers)}
        for stack, found in self.attribution.items():
            arrays |= {f"{stack}.attribution": found.shares, f"{stack}.attribution_errors": found.errors}
        arrays |= {name: view.weights for name, view in self.views.items()}
        if "sentence_weights" in self.views:
            arrays["sentence_ids"] = self.views["sentence_weights"].sentences
        arrays |= {"alignment": self.alignment, "influence": self.influence and self.influence.scores}
        arrays |= {f"survey.{name}": x for name, x in self.survey.arrays().items()} if self.survey else {}
        return {name: np.asarray(value) for name, value in arrays.items() if value is not None}

    def html(self) -> str:
        """A whole page, which needs no network."""
        return render(self)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the page or, if the name ends in `.npz`, the arrays. It replaces only an earlier report."""
        require_replaceable(os.fspath(path))
        if os.fspath(path).endswith(".npz"):
            np.savez_compressed(archive := io.BytesIO(), allow_pickle=False, **self.arrays())
            write_file(path, archive.getvalue())
        else:
            write_file(path, self.html().encode())

    def _repr_html_(self) -> str:
        frame = 'title="Attention report" sandbox="allow-scripts" style="width: 100%; height: 900px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'


def require_replaceable(path: str) -> None:
    """Refuses a file that is not an earlier report."""
    target = os.path.realpath(path) if is_local(path) else path
    if is_plain_file(target) and not starts_like(target, _REPLACEABLE):
        refuse_to_replace([path], "that are not kzoo's reports")


def explain(
    model: Task,
    text: str,
    pair: str | None = None,
    *,
    max_tokens: int | None = None,
    probes: int | None = PROBES,
    label: str | None = None,
    steps: int = STEPS,
    survey: Survey | None = None,
    seed: int = 0,
) -> Report:
    """Raw and effective attention, hidden token attribution and integrated gradients for one text.

    A recurrent model has `views` in place of the first three.

    Args:
        pair: an encoder's second text, or a translator's target. A translator otherwise generates its own.
        max_tokens: a longer text is cut here, or at the model's `seq_len`, and the page says so. By default 128 for a
            Transformer, whose attribution takes time with the square of that.
        probes: as for `hidden_attribution`. 0 leaves that out, which saves most of the time.
        label, steps: as for `integrated_gradients`.
        survey: adds the plots of `survey_corpus`.
    """
    require_text_model(model)
    heads = len(model.backbone.heads())
    reading = read(model, text, pair, MAX_TOKENS if max_tokens is None and heads else max_tokens)
    outputs = intermediates(model, reading)
    attention, views = maps_of(model, outputs), views_of(model, reading, outputs)
    influence = (
        integrate(model, reading, label, steps)
        if model.has_prediction(reading.ids[first_stack(model)]) or label
        else None
    )
    attribution = {} if probes == 0 or not heads else attribute(model, reading, probes, seed)
    title = f"{type(model).__name__} on {model.backbone.architecture}" + f", {heads} heads" * bool(heads)
    return Report(
        title,
        label_tokens(model.tokenizer, reading),
        reading.left_out,
        attention,
        attribution,
        influence,
        survey,
        views,
    )
