"""Writes a very small model of each family, as inputs for each target, into the given folder."""

import json
import sys
from pathlib import Path

import gguf

from support.adapters import adapt
from support.families import FAMILIES, family_model
from support.gguf_files import save_gguf
from support.grouped_models import save_quantized

OUT = Path(sys.argv[1])
SIZES = {
    "vocab_size": 8,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "pad_token_id": 0,
}
RECURRENT_SIZES = {"num_hidden_layers": 2, "block_types": ["recurrent", "attention"]}
DELTA_SIZES = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
GEMMA4_SIZES = {"global_head_dim": 64, "vocab_size_per_layer_input": 8}
PATTERNS = {"r": 2, "rank_pattern": {r"0\..*v_proj": 3}, "alpha_pattern": {"o_proj": 7}}
ROPE = {"rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
OTHER_SETTINGS = [
    {},
    {"rope_scaling": {"type": "linear", "factor": 2.0}, "partial_rotary_factor": 1},
    {
        "rope_parameters": ROPE
        | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
    },
    {"rope_parameters": ROPE | {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1, "mscale": 1}},
]


def small_model(family, **settings):
    delta = DELTA_SIZES if "linear_num_key_heads" in FAMILIES[family] else {}
    gemma4 = GEMMA4_SIZES if "gemma4" in family else {}
    layers = len(FAMILIES[family].get("layer_types", [None]))
    return family_model(family, **SIZES | delta | gemma4 | {"num_hidden_layers": layers} | settings)


def write_seed(target, name, data):
    (OUT / "corpus" / target).mkdir(parents=True, exist_ok=True)
    (OUT / "corpus" / target / name).write_bytes(data)


def write_gguf_seeds(name, model, format="F32", **options):
    save_gguf(model, OUT / f"{name}.gguf", format, **options)
    for path in OUT.glob("*.gguf"):
        header = path.read_bytes()[: gguf.GGUFReader(path).data_offset]
        write_seed("gguf", path.name, header + b"\0")
        path.unlink()


def write_folder_seeds(folder):
    config = json.loads((folder / "config.json").read_text())
    data = (folder / "model.safetensors").read_bytes()
    header = data[8 : 8 + int.from_bytes(data[:8], "little")]
    index = json.dumps({"weight_map": dict.fromkeys(list(json.loads(header))[:3], "shard")})
    write_seed("safetensors", folder.name, f"{json.dumps(config)}\n\n".encode() + header)
    write_seed("safetensors", f"{folder.name}-index", f"{{}}\n{index}\n".encode() + header)
    write_seed("safetensors", "whole", b"{}\n\n" + (2).to_bytes(8, "little") + b"{}")

    for number, settings in enumerate(OTHER_SETTINGS):
        parts = {"weights": folder.name, "config": config | settings}
        if (adapter := folder / "adapter_config.json").exists():
            parts["adapter"] = json.loads(adapter.read_text())
        write_seed("config", f"{folder.name}-{number}", json.dumps(parts).encode())


if __name__ == "__main__":
    weights = OUT / "weights"
    for family in FAMILIES:
        model = small_model(family, **RECURRENT_SIZES if family == "recurrent_gemma" else {})
        model.save_pretrained(weights / family)
    for family in sorted(FAMILIES.keys() - {"recurrent_gemma", "gemma2", "gemma3_text"}):
        write_gguf_seeds(family, small_model(family))
    for family in ("gemma2", "gemma3_text"):
        write_gguf_seeds(family, small_model(family, num_hidden_layers=2), "Q8_0")
    write_gguf_seeds("split", small_model("qwen2"), split_max_tensors=10)
    for layout in ("gptq", "gemm"):
        save_quantized(small_model("mistral"), weights / layout, layout)
    small_model("mistral").save_pretrained(weights / "adapted")
    adapt(small_model("mistral"), weights / "adapted", **PATTERNS)
    for folder in weights.iterdir():
        write_folder_seeds(folder)
