"""Saves tiny random Transformers models, under kzoo's weight names, with their inputs and outputs.

Run it in the peers' environment: `.venv-peers/bin/python tools/make_reference_fixtures.py`.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
SHAPE = {"vocab_size": 40, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
OURS = {"vocab_size": 40, "width": 16, "heads": 2, "inner_width": 24}

BERT_NAMES = {
    r"^bert\.": "backbone.",
    r"embeddings\.word_embeddings\.weight": "token_embedding.embeddings",
    r"embeddings\.token_type_embeddings\.weight": "segment_embedding.embeddings",
    r"embeddings\.position_embeddings\.weight": "position_embedding.embeddings",
    r"embeddings\.LayerNorm": "embedding_norm",
    r"encoder\.layer": "blocks",
    r"attention\.self": "attention",
    r"attention\.output\.dense": "attention.out",
    r"attention\.output\.LayerNorm": "attention_norm",
    r"intermediate\.dense": "feed_forward.up",
    r"output\.dense": "feed_forward.down",
    r"output\.LayerNorm": "feed_forward_norm",
    r"pooler\.dense": "pooler",
    r"cls\.predictions\.transform\.LayerNorm": "transform.norm",
    r"cls\.predictions\.transform": "transform",
    r"cls\.predictions\.(decoder\.)?bias": "output_bias",
    r"cls\.seq_relationship": "next_sentence_logits",
}
MODERN_NAMES = {
    r"^model\.": "backbone.",
    r"embeddings\.tok_embeddings\.weight": "token_embedding.embeddings",
    r"embeddings\.norm": "embedding_norm",
    r"layers": "blocks",
    r"attn_norm": "attention_norm",
    r"attn\.Wqkv": "attention.query|key|value",
    r"attn\.Wo": "attention.out",
    r"mlp_norm": "feed_forward_norm",
    r"mlp\.Wi": "feed_forward.gate|up",
    r"mlp\.Wo": "feed_forward.down",
    r"^head": "transform",
    r"decoder\.bias": "output_bias",
}
GPT2_NAMES = {
    r"^transformer\.": "backbone.",
    r"wte\.weight": "token_embedding.embeddings",
    r"wpe\.weight": "position_embedding.embeddings",
    r"\.h\.": ".blocks.",
    r"ln_1": "attention_norm",
    r"ln_2": "feed_forward_norm",
    r"ln_f": "final_norm",
    r"attn\.c_attn": "attention.query|key|value",
    r"attn\.c_proj": "attention.out",
    r"mlp\.c_fc": "feed_forward.up",
    r"mlp\.c_proj": "feed_forward.down",
    r"(?<!norm)\.weight": ".kernel",  # stored as [in, out] already
}
LLAMA_NAMES = {
    r"^model\.norm": "backbone.final_norm",
    r"^model\.": "backbone.",
    r"embed_tokens\.weight": "token_embedding.embeddings",
    r"lm_head\.weight": "backbone.output_embedding.embeddings",
    r"layers": "blocks",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "feed_forward_norm",
    **{rf"self_attn\.{name[0]}_proj": f"attention.{name}" for name in ("query", "key", "value", "out")},
    r"mlp\.(\w+)_proj": r"feed_forward.\1",
}


def renamed(model: Any, table: dict[str, str]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    for name, parameter in model.named_parameters():
        for pattern, replacement in table.items():
            name = re.sub(pattern, replacement, name)
        array = parameter.detach().numpy()
        if name.endswith(".weight"):
            name, array = name.removesuffix("weight") + ("kernel" if array.ndim == 2 else "scale"), array.T
        fused = re.search(r"\w+(\|\w+)+", name)
        names = [name.replace(fused[0], part) for part in fused[0].split("|")] if fused else [name]
        arrays |= dict(zip(names, map(np.ascontiguousarray, np.split(array, len(names), axis=-1)), strict=True))
    return arrays


def write(name: str, model: Any, table: dict[str, str], preset: str, settings: dict[str, Any]) -> None:
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    ids = torch.randint(5, 40, (3, 12))
    mask = torch.arange(12) < torch.tensor([12, 7, 3])[:, None]
    segments = (torch.arange(12) > 4).long().expand(3, 12)
    with torch.no_grad():
        outputs = model.eval()(ids, attention_mask=mask, **({"token_type_ids": segments} if name == "bert" else {}))
    tensors = {"token_ids": ids, "padding_mask": mask, "segment_ids": segments, "logits": outputs[0]}
    tensors |= {"next_sentence": outputs[1]} if name == "bert" else {}
    arrays = renamed(model, table) | {f"case.{key}": value.contiguous().numpy() for key, value in tensors.items()}
    about = {"transformers": transformers.__version__, "preset": preset, "settings": json.dumps(OURS | settings)}
    save_file(arrays, FIXTURES / f"transformers_{name}.safetensors", about)


def main() -> None:
    torch.manual_seed(0)
    bert = transformers.BertConfig(**SHAPE, num_hidden_layers=2, max_position_embeddings=16)
    write("bert", transformers.BertForPreTraining(bert), BERT_NAMES, "bert-tiny", {"layers": 2, "max_length": 16})
    for name, biases in (("modern", False), ("modern_biased", True)):
        ids = dict.fromkeys(("pad_token_id", "eos_token_id", "bos_token_id", "cls_token_id", "sep_token_id"), 0)
        config = transformers.ModernBertConfig(
            **SHAPE,
            **ids,
            **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), biases),
            num_hidden_layers=4,
            local_attention=4,
            global_attn_every_n_layers=3,
            global_rope_theta=5000.0,
            local_rope_theta=100.0,
        )
        settings = {"layers": 4, "local_radius": 2, "global_every": 3}
        settings |= {"global_rotary_base": 5000, "local_rotary_base": 100}
        settings |= dict.fromkeys(("attention_bias", "feed_forward_bias", "norm_bias", "head_bias"), biases)
        write(name, transformers.ModernBertForMaskedLM(config), MODERN_NAMES, "modern-mini", settings)
    gpt2 = transformers.GPT2Config(vocab_size=40, n_embd=16, n_head=2, n_inner=24, n_layer=2, n_positions=16)
    write("gpt2", transformers.GPT2LMHeadModel(gpt2), GPT2_NAMES, "gpt2", {"layers": 2, "max_length": 16})
    for name, default in (("llama", True), ("llama_untied", False)):
        shape = SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
        llama = transformers.LlamaConfig(
            **shape, rms_norm_eps=1e-5, attention_bias=default, tie_word_embeddings=default
        )
        settings = {"layers": 2, "heads": 4, "attention_bias": default, "tied_embeddings": default}
        write(name, transformers.LlamaForCausalLM(llama), LLAMA_NAMES, "gpt-nano", settings)


if __name__ == "__main__":
    main()
