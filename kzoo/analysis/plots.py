"""A survey's plots, each beside the claim that it tests."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kzoo.analysis.survey import Survey

_BLUE, _ORANGE, _GREY = "#0072B2", "#D55E00", "#666666"  # safe for colour-blind readers


class Plot(NamedTuple):
    title: str
    claim: str  # the paper's, which was made for BERT or for a translator
    finding: str
    limit: str  # what it does not show
    png: bytes


def draw_survey(survey: Survey) -> Iterator[Plot]:
    from matplotlib.figure import Figure  # slow to import

    for draw in (_correlation, _identifiability, _own_contribution, _distance, _roles):
        figure = Figure(figsize=(6.4, 3.8), dpi=130, layout="constrained")
        words, png = draw(figure.subplots(), survey), io.BytesIO()
        figure.savefig(png, format="png")
        yield Plot(*words, png.getvalue())


Words = tuple[str, str, str, str]


def _band(axes: Any, x: np.ndarray, values: np.ndarray, of: str) -> np.ndarray:
    """The median of each row of `values`, and their middle half."""
    low, median, high = np.percentile(values, [25, 50, 75], axis=1)
    axes.fill_between(x, low, high, color=_BLUE, alpha=0.2, linewidth=0, label=f"middle half of the {of}")
    axes.plot(x, median, color=_BLUE, marker="o", markersize=4, label="median")
    return median


def _finish(axes: Any, **settings: Any) -> None:
    axes.set(**settings)
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.25)
    axes.legend()


def _correlation(axes: Any, survey: Survey) -> Words:
    median, lengths = _band(axes, survey.lengths, survey.correlations, "heads"), survey.lengths
    axes.axvline(survey.head_width, color=_GREY, linestyle="--", label="head size")
    _finish(axes, xlabel="tokens", ylabel="Pearson's r of raw and effective", ylim=(min(0, median.min()), 1.03))
    return (
        "Raw and effective attention",
        "Brunner et al.: they correlate less as sequences grow past the head size.",
        f"The median head's r is {median[0]:.2f} at {lengths[0]} tokens, and {median[-1]:.2f} at {lengths[-1]}.",
        "The texts were joined to reach each length, so long sequences are not natural documents.",
    )


def _identifiability(axes: Any, survey: Survey) -> Words:
    accuracies, name = survey.identifiability, {"linear": "linear map", "mlp": "MLP", "none": "no map"}[survey.mapping]
    layers = np.arange(len(accuracies["l2"]))
    for metric, label, colour, marker in (("cosine", "cosine", _BLUE, "o"), ("l2", "L2", _ORANGE, "s")):
        axes.plot(layers, accuracies[metric], color=colour, marker=marker, markersize=4, label=f"{label}, {name}")
        style = {"color": colour, "marker": marker, "markersize": 4, "fillstyle": "none", "linestyle": ":"}
        axes.plot(layers, survey.unmapped[metric], label=f"{label}, no map", **style)
    _finish(axes, xlabel="layer", ylabel="fraction of tokens identified", ylim=(0, 1.03))
    return (
        "Token identifiability",
        "Brunner et al.: tokens stay mostly identifiable, less so with depth, and better by angle than by distance.",
        f"After the last layer, {accuracies['cosine'][-1]:.1%} are identified by cosine "
        f"and {accuracies['l2'][-1]:.1%} by L2 "
        f"({name}); with no map, {survey.unmapped['cosine'][-1]:.1%} and {survey.unmapped['l2'][-1]:.1%}.",
        f"It is for the held-out fifth of {survey.texts:,} texts. A map fitted on few texts understates it.",
    )


def _own_contribution(axes: Any, survey: Survey) -> Words:
    median = _band(axes, np.arange(len(survey.own_shares)), survey.own_shares, "tokens")
    _finish(axes, xlabel="layer", ylabel="fraction of a vector from its own token", ylim=(0, None))
    return (
        "A token's own contribution",
        "Brunner et al.: inputs mix strongly, and a token's contribution to its own vector falls with depth.",
        f"The median is {median[0]:.1%} after the first layer, and {median[-1]:.1%} after the last.",
        f"It is for {survey.own_shares.shape[1]:,} tokens, and the fractions are smaller in longer texts.",
    )


def _distance(axes: Any, survey: Survey) -> Words:
    fractions, last = survey.by_distance, len(survey.by_distance) - 1
    styles = {last // 2: (_GREY, "--"), 0: (_BLUE, "-"), last: (_ORANGE, "-.")}
    for layer, (colour, style) in sorted(styles.items()):
        axes.plot(np.ma.masked_equal(fractions[layer], 0), color=colour, linestyle=style, label=f"layer {layer}")
    _finish(axes, xlabel="distance in tokens", ylabel="mean fraction from one input", yscale="log")
    near, far = min(1, fractions.shape[1] - 1), fractions.shape[1] // 2
    return (
        "Contribution by distance",
        "Brunner et al.: the context that is mixed in stays mostly local.",
        f"After the last layer a neighbour contributes {fractions[-1, near]:.1%}, "
        f"and a token {far} away {fractions[-1, far]:.1%}.",
        "The greatest distances are mostly those to the special tokens at a text's ends.",
    )


def _roles(axes: Any, survey: Survey) -> Words:
    roles = survey.roles
    grid = np.ma.masked_all(np.max([role.head[1:] for role in roles], axis=0) + 1)
    for role in roles:
        grid[role.head[1:]] = role.confidence
        marks = [f"{role.offset:+}" if name == "positional" else name[0].upper() for name in role.roles]
        colour = "black" if role.confidence > 0.5 else "white"
        axes.text(role.head.number, role.head.layer, " ".join(marks), ha="center", va="center", color=colour, size=8)
    axes.figure.colorbar(axes.imshow(grid, cmap="cividis", vmin=0, vmax=1, aspect="auto"), label="confidence")
    axes.set(xlabel="head (±n: positional, R: rare tokens, S: syntactic)", ylabel="layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    names = ["positional", "rare", *["syntactic"] * bool(roles[0].relations)]
    counts = ", ".join(f"{sum(name in role.roles for role in roles)} {name}" for name in names)
    return (
        "Head roles",
        "Voita et al.: a few confident heads have clear roles, and matter most.",
        f"Of {len(roles)} heads: {counts}." + " Syntactic ones need parsed sentences." * (not roles[0].relations),
        "A role describes where a head looks, not whether the model needs it.",
    )
