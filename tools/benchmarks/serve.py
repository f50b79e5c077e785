"""Text to label with DistilBERT, in float32: SST-2's validation sentences, in their order, 1 or 32 to a request."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from tools.benchmarks.case import Case, Done, Turn, lines, within

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS, MEAN_TOKENS = 64, 25.2  # in a turn; in a text


def _turn(ask: Callable[[list[str]], list[float]]) -> Turn:
    texts = [line.partition("\t")[0] for line in lines("sst2-glue/dev.tsv")[1:]]

    def turn(number: int, batch_size: str) -> Done:
        starts = range(number * TEXTS, (number + 1) * TEXTS, int(batch_size))
        return Done(TEXTS, [float(score) for at in starts for score in ask(texts[at : at + int(batch_size)])])

    return turn


def with_kzoo(folder: Path) -> Turn:
    import kzoo
    from kzoo.serving.session import Served

    kzoo.tune_process("float32")
    exported = kzoo.export(kzoo.load(MODEL), folder / "model")
    served = Served(str(exported and exported.path))
    return _turn(lambda texts: list(served(text=texts)["score"]))


def with_transformers(compiled: bool, _: Path) -> Turn:
    import transformers

    pipeline = transformers.pipeline("text-classification", MODEL, device="cpu")
    if compiled:
        pipeline.model.compile(dynamic=True)
    return _turn(lambda texts: [row["score"] for row in pipeline(texts, batch_size=len(texts))])


CASE = Case(
    sides={
        "kzoo": with_kzoo,
        "transformers": partial(with_transformers, False),
        "transformers_compiled": partial(with_transformers, True),
    },
    unit="texts",
    flops=2 * 6 * 12 * 768**2 * MEAN_TOKENS,
    turns=5,
    check=within(1e-4),
    variants=("1", "32"),
)
