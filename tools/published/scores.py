"""Pretrained models on public data. Transformers' side uses its own tokenizer, windows and search."""

from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu
import torch
import transformers

import kzoo
from kzoo.training.scores import answer_scores


def _theirs(opener: Any, name: str) -> tuple[Any, Any]:
    torch.set_grad_enabled(False)
    return opener.from_pretrained(name).eval(), transformers.AutoTokenizer.from_pretrained(name)


def _compared(what: str, ours: list[Any], theirs: list[Any], score: Any, limit: float) -> dict[str, Any]:
    scores = {"kzoo": float(score(ours)), "transformers": float(score(theirs))}
    same = float(np.mean([a == b for a, b in zip(ours, theirs, strict=True)]))
    return {
        "score": what,
        **scores,
        "same_answers": same,
        "passes": abs(scores["kzoo"] - scores["transformers"]) <= limit,
    }


def sst2(data: Path) -> dict[str, Any]:
    name, rows = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        kzoo.io.read_examples(data / "sst2-glue/dev.tsv"),
    )
    classifier = kzoo.load(name)
    ours = [list(classifier.labels or ()).index(result["label"]) for result in classifier.infer(rows.texts)]
    model, tokenizer = _theirs(transformers.AutoModelForSequenceClassification, name)
    batches = (tokenizer(rows.texts[at : at + 8], padding=True, return_tensors="pt") for at in range(0, len(rows), 8))
    theirs = [number for batch in batches for number in model(**batch).logits.argmax(1).tolist()]
    return _compared(
        "accuracy on SST-2 dev", ours, theirs, lambda found: np.mean(np.array(rows.targets, int) == found), 0.002
    )


def xquad(data: Path) -> dict[str, Any]:
    name, questions = (
        "distilbert/distilbert-base-cased-distilled-squad",
        kzoo.io.read_questions(data / "xquad/xquad.en.json"),
    )
    ours = [result["answer"] for result in kzoo.load(name).infer(questions.texts, questions.pairs, batch_size=8)]
    model, tokenizer = _theirs(transformers.AutoModelForQuestionAnswering, name)
    theirs = []
    for row in questions.rows:
        cutting = {"max_length": 384, "stride": 128, "truncation": "only_second", "return_overflowing_tokens": True}
        windows, best = tokenizer(row.question, row.context, return_offsets_mapping=True, **cutting), []
        for at, (ids, offsets) in enumerate(zip(windows["input_ids"], windows["offset_mapping"], strict=True)):
            first, last = (x[0].numpy() for x in model(torch.tensor([ids]))[:2])
            positions = [position for position, side in enumerate(windows.sequence_ids(at)) if side == 1]
            spans = ((i, j) for n, i in enumerate(positions) for j in positions[n : n + 30])
            total, i, j = max((first[i] + last[j], i, j) for i, j in spans)
            best.append((total, row.context[offsets[i][0] : offsets[j][1]]))
        theirs.append(max(best)[1])
    references = [row.answers for row in questions.rows]
    return _compared(
        "F1 on XQuAD English", ours, theirs, lambda found: 100 * answer_scores(found, references)["f1"], 0.3
    )


def multi30k(data: Path) -> dict[str, Any]:
    name, prefix = "google-t5/t5-small", "translate English to German: "
    pairs = sorted(
        kzoo.io.ParallelText(data / "multi30k/val.en", data / "multi30k/val.de"), key=lambda pair: len(pair[0])
    )
    sources, references = [prefix + source for source, _ in pairs], [target for _, target in pairs]
    ours = kzoo.load(name).generate(sources, 64)
    model, tokenizer = _theirs(transformers.AutoModelForSeq2SeqLM, name)
    batches = (tokenizer(sources[at : at + 32], padding=True, return_tensors="pt") for at in range(0, len(sources), 32))
    theirs = [
        text
        for x in batches
        for text in tokenizer.batch_decode(model.generate(**x, max_new_tokens=64), skip_special_tokens=True)
    ]
    return _compared(
        "greedy BLEU on Multi30k val", ours, theirs, lambda found: sacrebleu.corpus_bleu(found, [references]).score, 0.3
    )


CHECKS = {"sst2": sst2, "xquad": xquad, "multi30k": multi30k}
