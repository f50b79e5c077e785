"""The README of a folder for Transformers."""

import json
from typing import Any

from kzoo.tasks import Seq2Seq
from kzoo.tasks.generator import Generator

MARK = "<!-- exported by kzoo -->"

# For each kind of task, the hub's name for it and the class that opens it.
USES = {
    "masked_lm": ("fill-mask", "AutoModelForMaskedLM"),
    "classifier": ("text-classification", "AutoModelForSequenceClassification"),
    "tagger": ("token-classification", "AutoModelForTokenClassification"),
    "span_answerer": ("question-answering", "AutoModelForQuestionAnswering"),
    "embedder": ("feature-extraction", "AutoModel"),
    "causal_lm": ("text-generation", "AutoModelForCausalLM"),
    "seq2seq": ("translation", "AutoModelForSeq2SeqLM"),
}


def model_card(model: Any, config: dict[str, Any], about: str) -> str:
    (tag, opener), backbone = USES[model.kind], model.backbone.config
    if backbone.reads == "images":
        tag, opener = (
            ("image-classification", "AutoModelForImageClassification")
            if model.kind == "classifier"
            else ("image-feature-extraction", opener)
        )
    text = json.dumps((model.source_prefix if isinstance(model, Seq2Seq) else "") + "Some text.")
    inputs = '"Which text?", "Some text."' if model.kind == "span_answerer" else text
    run = (
        "tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)"
        if isinstance(model, Generator)
        else "model(**inputs)"
    )
    code = [
        f"from transformers import {opener}" + ", AutoTokenizer" * bool(model.tokenizer),
        "",
        f'model = {opener}.from_pretrained("path/to/this/folder")',
        'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")',
        f'inputs = tokenizer({inputs}, return_tensors="pt")',
        f"print({run})",
    ]
    sections = [
        f"---\nlibrary_name: transformers\npipeline_tag: {tag}\ntags: [kzoo]\n---\n{MARK}",
        f"# A {config['architectures'][0]} from kzoo",
        f"{backbone.layers} layers of hidden size {backbone.width}, and {model.count_params():,} parameters.",
        "## Use",
        "\n".join(f"    {line}".rstrip() for line in (code if model.tokenizer else code[:3])),
        about.strip(),
        "## Limits",
        "The model reflects its training text, biases included. That text's licence may bind it, as may that of any "
        "model that it started from.",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
