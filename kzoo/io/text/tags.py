"""What a word's tag says about the span that the word is in."""

import re
from collections.abc import Sequence
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])[-_](.+)")
_BARE_KIND = "span"


class Tag(NamedTuple):
    kind: str | None  # None outside any span
    begins: bool = False  # a span starts here, whatever came before
    closes: bool = False


def meanings(labels: Sequence[str]) -> dict[str, Tag]:
    """A tag with no prefix joins its like if there is an `O`. If there is none, as for parts of speech, it stands
    alone. Tags that are only prefixes, such as `B` and `I`, are of the kind "span"."""
    are_bare = _are_bare(labels)

    def meaning(label: str) -> Tag:
        if match := _PREFIXED.fullmatch(f"{label}-{_BARE_KIND}" if are_bare else label):
            return Tag(match[2], match[1] in "BSU", match[1] in "ESLU")
        return Tag(None) if label == OUTSIDE else Tag(label, OUTSIDE not in labels, OUTSIDE not in labels)

    return {label: meaning(label) for label in labels}


def is_tag(text: str) -> bool:
    """Whether it is plainly one."""
    return text == OUTSIDE or _PREFIXED.fullmatch(text) is not None


def inside(label: str, labels: Sequence[str]) -> str:
    """The tag of what goes on from a word with this one."""
    return f"I{label[1:]}" if _PREFIXED.fullmatch(label) or (label != OUTSIDE and _are_bare(labels)) else label


def _are_bare(labels: Sequence[str]) -> bool:
    return OUTSIDE in labels and set(labels) <= {*"BIESLU", OUTSIDE}


def spans_of(tags: Sequence[Tag]) -> set[tuple[str, int, int]]:
    """(kind, first word, last word), as CoNLL's scorer finds them: a span may also start with `I-`."""
    spans: list[tuple[str, int, int]] = []
    for at, (tag, previous) in enumerate(zip(tags, [Tag(None), *tags], strict=False)):
        if tag.kind is not None:
            goes_on = previous.kind == tag.kind and not (tag.begins or previous.closes)
            spans.append((tag.kind, spans.pop()[1] if goes_on else at, at))
    return set(spans)
