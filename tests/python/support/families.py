"""A small random model of each family, and the check of its logits."""

import contextlib
import copy

import numpy as np
import torch
import transformers

from qmill._engine import Engine, LoadOptions
from support.blocks import row_error
from support.checkpoints import CONTEXT, VOCAB, norm_offset, random_model, reference_logits
from support.requests import forced, run

WINDOW = 24
LENGTH = 80
# Some 16 values in a row are rounded to f16 on the way to the logits. This is four times their sum.
TOLERANCE = 4 * 16**0.5 * 2.0**-11

_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": WINDOW}
_GEMMA4 = {
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
}
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 128}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.07,
    "residual_multiplier": 0.3,
    "logits_scaling": 4.0,
    "rms_norm_eps": 0.01,  # Large enough to show whether it follows the residual's multiplier.
}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None},
    "ministral3": {
        "head_dim": 64,
        "rope_parameters": _YARN
        | {
            "original_max_position_embeddings": 25,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
            "max_position_embeddings": CONTEXT,
        },
    },
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 128, "rope_parameters": _YARN},
    "qwen3_moe": _EXPERTS | {"num_experts": 6, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "qwen3_next": _DELTA | _SHARED_EXPERT | {"shared_expert_intermediate_size": 96},
    "qwen3_5_text": _DELTA | {"linear_num_value_heads": 6},
    "qwen3_5_moe_text": _DELTA | _SHARED_EXPERT,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": _GEMMA4["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 32,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gemma4_unified_text": _GEMMA4,
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE
    | {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 384,
        "position_embedding_type": "rope",
    },
    "gpt_oss": _EXPERTS
    | {
        "num_local_experts": 4,
        "sliding_window": WINDOW,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "recurrent_gemma": {
        "num_hidden_layers": 4,
        "hidden_size": 192,  # Its square root is no bf16 number.
        "lru_width": 160,
        "num_key_value_heads": 1,
        "attention_window_size": WINDOW,
        "logits_soft_cap": 3.0,
        "w_init_variance_scale": 1.0,
    },
}


def _draw_gemma4_scales(model):
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("router.scale"):  # The router divides by this root.
            tensor.uniform_(0.5, 1.5).mul_(len(tensor) ** 0.5)
        elif "k_norm" in name:  # Scores have no other scale, here as in the trained models.
            tensor.div_(len(tensor) ** 0.5)


def family_model(family, **settings):
    model = random_model(family, **copy.deepcopy(FAMILIES[family] | settings))
    for name, parameter in model.named_parameters():
        parameter.data -= norm_offset(model.config, name)
        if name.endswith("A_log"):  # Heads remember from one token to some hundreds.
            torch.nn.init.uniform_(parameter, -5, 1)
        elif name.endswith(("sinks", "gate_up_proj_bias")):  # Large enough to meet the clamp.
            torch.nn.init.normal_(parameter, std=3)
        elif "linear_attn.conv1d" in name:
            # SiLU then leaves q . k well above 0. Near 0, a head's norm would magnify rounding.
            torch.nn.init.normal_(parameter, std=2)
    if "gemma4" in family:
        _draw_gemma4_scales(model)
    if family == "recurrent_gemma":
        # It ignores `initializer_range`, and would draw these eight times as large.
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2 and ("mlp_block" in name or "embed_tokens" in name):
                torch.nn.init.normal_(parameter, std=model.config.initializer_range)
    if family == "gpt_oss":
        # transformers 5.17 ignores these two settings, and always takes the published values.
        for experts in (layer.mlp.experts for layer in model.model.layers):
            experts.alpha = settings.get("swiglu_alpha", experts.alpha)
            experts.limit = settings.get("swiglu_limit", experts.limit)
    model.set_attn_implementation("eager")  # The others leave out the soft cap.
    return model.eval()


def with_vision_tower(text):
    """Wraps a Gemma 3 text model as the published ones are."""
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    return whole


@torch.no_grad()
def _router_logits(model, ids):
    batch = torch.tensor(ids[None], device=model.device)
    if "gemma4" not in model.config.model_type:
        return model(batch, output_router_logits=True).router_logits
    # Gemma 4's routers give probabilities, which not every version of transformers passes on.
    logits = []
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".router"):
                hook = module.register_forward_hook(lambda *call: logits.append(call[2][0].log()))
                hooks.enter_context(hook)
        model(batch)
    return logits


def random_ids(model, seed, length=LENGTH, margin=0.03):
    """Ids for which no router is so close to a tie that rounding could choose another expert."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(VOCAB, size=length)
    config = model.config
    while used := getattr(config, "top_k_experts", 0) or getattr(config, "num_experts_per_tok", 0):
        ranked = torch.stack(_router_logits(model, ids)).cpu().sort(descending=True).values
        close = (ranked[..., used - 1] - ranked[..., used] < margin).any(0).numpy()
        if not close.any():
            break
        ids[close] = rng.integers(VOCAB, size=close.sum())
    return ids.tolist()


def assert_logprobs_match(result, logits, tolerance=TOLERANCE):
    """An answer's log-probabilities are as near to the reference's as its logits have to be."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    expected = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    for token, (own, top), row, raw in zip(
        result.tokens, result.logprobs, expected, logits, strict=True
    ):
        ids, values = zip((token, own), *top, strict=True)
        # The error of 21 values, beside the size that 21 logits of that row have.
        bound = 2 * tolerance * np.sqrt(np.mean(raw**2) * len(ids))
        assert np.linalg.norm(values - row[list(ids)]) < bound
        assert np.linalg.norm(values[1:] - np.sort(row)[:-21:-1]) < bound


def assert_matches(model, path, device, tolerance=TOLERANCE, **options):
    """Prefill, chunks and decoding, alone and in a batch, against the transformers `model`."""
    ids = [random_ids(model, seed) for seed in range(3)]
    expected = np.stack([reference_logits(model, sequence) for sequence in ids])
    for chunk in (2048, 19, 1):
        engine = Engine(path, LoadOptions(device, chunk=chunk, **options))
        error = row_error(engine.logits(ids[0]), expected[0])
        assert error < tolerance, (chunk, error)

    engine = Engine(path, LoadOptions(device, chunk=32, sequences=3, **options))
    starts = [1, WINDOW - 4, LENGTH - 20]
    requests = [forced(text[: start + 10], start) for text, start in zip(ids, starts, strict=True)]
    for result, logits, start in zip(run(engine, requests), expected, starts, strict=True):
        assert_logprobs_match(result, logits[start - 1 : start + 9], tolerance)
