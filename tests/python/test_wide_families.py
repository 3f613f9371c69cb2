"""Two layers of Qwen3.5, gpt-oss and Gemma 4 at their real widths and in their usual formats, which
take the tuned GPU kernels. The reference is transformers in float32, on what `gguf` decodes."""

import numpy as np
import pytest
import torch

from qmill._engine import Engine, LoadOptions
from support.blocks import decode, random_matrix, row_error
from support.checkpoints import reference_logits
from support.families import TOLERANCE, assert_logprobs_match, family_model, random_ids
from support.gguf_files import save_gguf_blocks
from support.requests import forced, run

pytestmark = pytest.mark.gpu

POOL_ROWS = 1024
TOKENS = 96
# To save time, the models with experts have fewer than the 256, 32 and 128 of the published ones.
MODELS = {
    "qwen3_5_text": {
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
    },
    "qwen3_5_moe_text": {
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 136,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "gpt_oss": {
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
    },
    "gemma4_unified_text": {
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
    },
    "gemma4_text": {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "num_experts": 16,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
}


def format_of(family, name):
    """Q4_K_M's mix, or that of gpt-oss's files. None for what they keep in F32."""
    if name.endswith(("bias", "gate.weight", "router.weight", "router.proj.weight")):
        return None
    if family == "gpt_oss":
        return "MXFP4" if "experts" in name else "Q8_0"
    finer = name.startswith("model.layers.0.") and ("down_proj" in name or "in_proj_qkv" in name)
    if family == "gemma4_text" and "down_proj" in name:  # 256 does not divide its rows.
        return "Q8_0" if finer else "Q5_0"
    return "Q6_K" if finer or "v_proj" in name or "lm_head" in name else "Q4_K"


class Rows:
    """Pools of random quantized rows. Drawing a matrix from one is far faster than decoding it."""

    def __init__(self):
        self._rng = np.random.default_rng(0)
        self._values, self._blocks, self._places = {}, {}, {}

    def draw(self, format, shape, device):
        pool = format, shape[-1]
        if pool not in self._values:
            self._blocks[pool] = random_matrix(self._rng, format, POOL_ROWS, shape[-1])
            values = decode(self._blocks[pool], format) + 0  # As saving does, to lose -0.
            self._values[pool] = torch.from_numpy(values).to(device)
            self._places |= {row[:128].tobytes(): (pool, i) for i, row in enumerate(values)}
        return self._values[pool][torch.from_numpy(self._rng.integers(POOL_ROWS, size=shape[:-1]))]

    def blocks_of(self, _, values):
        """The format and blocks of a tensor whose rows were drawn here, in whatever order."""
        starts = values.reshape(-1, values.shape[-1])[:, :128]
        places = [self._places.get(start.tobytes()) for start in starts]
        if places[0] is None:
            return None
        pool = places[0][0]
        indices = np.reshape([index for _, index in places], values.shape[:-1])
        return pool[0], self._blocks[pool][indices]


def wide_model(family, path, device, **settings):
    with torch.device(device):
        model = family_model(family, initializer_range=settings["hidden_size"] ** -0.5, **settings)
    rows = Rows()
    for name, parameter in model.requires_grad_(False).named_parameters():
        if parameter.ndim == 1 or "conv1d" in name or not (format := format_of(family, name)):
            continue
        matrices = parameter.mT if family == "gpt_oss" and parameter.ndim == 3 else parameter
        values = rows.draw(format, matrices.shape, device)
        if "linear_attn.out_proj" in name:  # The file's rows hold the value heads in turns.
            values = values.unflatten(1, (-1, settings["linear_num_key_heads"], 128))
            values = values.transpose(1, 2).flatten(1)
        matrices.copy_(values)
    return model, save_gguf_blocks(model, path, rows.blocks_of)


@pytest.mark.parametrize("family", MODELS)
def test_prefill_decoding_and_a_batch_match_transformers(tmp_path, family):
    model, file = wide_model(family, tmp_path / "model.gguf", "cuda", **MODELS[family])
    # Rounding moves a router's logits by about 0.001. Among many experts, wide margins are rare.
    ids = random_ids(model, 0, TOKENS, margin=0.01 if "moe" in family else 0.03)
    expected = reference_logits(model, ids)
    for chunk, tokens in ((TOKENS, TOKENS), (1, 30)):
        logits = Engine(file, LoadOptions("cuda", chunk=chunk)).logits(ids[:tokens])
        assert row_error(logits, expected[:tokens]) < TOLERANCE, chunk

    starts = range(1, TOKENS - 5, 5)
    requests = [forced(ids[: start + 5], start) for start in starts]
    engine = Engine(file, LoadOptions("cuda", sequences=len(starts)))
    for result, start in zip(run(engine, requests), starts, strict=True):
        assert_logprobs_match(result, expected[start - 1 : start + 4])
