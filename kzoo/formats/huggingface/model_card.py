"""The README of a folder for Transformers."""

from typing import Any

from kzoo.formats.huggingface.task_formats import TaskFormat

MARK = "<!-- exported by kzoo -->"


def model_card(model: Any, row: TaskFormat, config: dict[str, Any], about: str) -> str:
    backbone = model.backbone.config
    tag, opener = row.uses[backbone.reads]
    run = (
        "tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)"
        if model.generates
        else "model(**inputs)"
    )
    code = [
        f"from transformers import {opener}" + ", AutoTokenizer" * bool(model.tokenizer),
        "",
        f'model = {opener}.from_pretrained("path/to/this/folder")',
        'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")',
        f'inputs = tokenizer({row.example(model)}, return_tensors="pt")',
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
