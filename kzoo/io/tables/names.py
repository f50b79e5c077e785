"""The names that data sets usually give their columns, in the form that `plain` returns."""

import re

TEXTS = frozenset(
    {"text", "texts", "sentence", "sentences", "review", "reviewtext", "content", "body", "document", "article"}
    | {"comment", "commenttext", "message", "tweet", "utterance", "phrase", "question", "query", "input"}
)
PAIRS = (
    *((stem + "1", stem + "2") for stem in ("sentence", "sent", "s", "text", "question", "string")),
    *((stem + "a", stem + "b") for stem in ("sentence", "text")),
    ("1string", "2string"),
    ("premise", "hypothesis"),
    ("text", "pair"),
    ("text", "textpair"),
    ("question", "sentence"),
    ("question", "context"),
    ("question", "passage"),
    ("query", "passage"),
)
SOURCES_AND_TARGETS = (
    *((source, target) for source in ("source", "input") for target in ("target", "output")),
    *((source, "summary") for source in ("dialogue", "article", "document", "text")),
    *(("prompt", target) for target in ("response", "completion")),
    ("src", "tgt"),
    ("src", "trg"),
    ("sourcetext", "targettext"),
    ("inputtext", "targettext"),
    ("article", "highlights"),
    ("question", "answer"),
)
DIALOGUES = frozenset({"dialog", "dialogue", "turns", "utterances", "messages", "conversation", "conversations"})
LANGUAGES = frozenset(
    {"en", "eng", "english", "de", "deu", "german", "deutsch", "fr", "fra", "french", "es", "spa", "spanish"}
    | {"it", "italian", "pt", "portuguese", "nl", "dutch", "ru", "russian", "pl", "polish", "cs", "czech"}
    | {"zh", "chinese", "ja", "japanese", "ko", "korean", "ar", "arabic", "hi", "hindi", "tr", "turkish"}
)
SURE_LABELS = frozenset({"label", "labels", "goldlabel"})
LABELS = SURE_LABELS | {"class", "category", "target", "sentiment", "intent", "topic", "tags", "score", "rating"}
IDS = frozenset({"id", "idx", "index", "uid", "guid"})
KNOWN = TEXTS | LABELS | IDS | {name for pair in PAIRS for name in pair}


def plain(name: str) -> str:
    """The name in lower case, with letters and digits only."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_id(name: str) -> bool:
    return plain(name) in IDS or re.search(r"(?i:[\W_]id)$|[a-z]I[dD]$", name) is not None
