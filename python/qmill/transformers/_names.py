"""How a GGUF file names and arranges the parameters of transformers' modules."""

import re

import numpy as np

from qmill._checkpoint import Checkpoint, DecoderConfig
from qmill.transformers._tensors import Order

# GGUF's name for each module, apart from the layer's number.
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts": "ffn_{}_exps",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_NEWER_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GEMMA4_NAMES = _NEWER_NAMES | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "experts": "ffn_{}_exps",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_MODULE = re.compile(r"(?:model\.layers\.(\d+)\.)?(.*)")


def split_name(name: str) -> tuple[str, str]:
    """GGUF's prefix for a module's layer, such as "blk.3.", and the module's name within it."""
    layer, kind = _MODULE.findall(name)[0]
    return f"blk.{layer}." if layer else "", kind


class Names:
    """A stem is the name of a module's tensors in the file, without ".weight" or ".bias"."""

    def __init__(self, checkpoint: Checkpoint, decoder: DecoderConfig) -> None:
        self._decoder = decoder
        self._architecture = checkpoint.metadata["general.architecture"]
        self._kinds = {_kind_of(tensor.name) for tensor in checkpoint.tensors}
        self._stems = _NEWER_NAMES if "post_attention_norm.weight" in self._kinds else _NAMES
        if self._architecture == "gemma4":
            self._stems = _GEMMA4_NAMES

    def stem(self, module: str) -> str | None:
        at, kind = split_name(module)
        return at + self._stems[kind] if kind in self._stems else None

    def has_bias(self, stem: str) -> bool:
        """transformers' settings cannot say which single projections have one."""
        return _kind_of(f"{stem}.bias") in self._kinds

    def offset(self, stem: str) -> float:
        """Some models add 1 to the weights of their norms, and the file holds the sums."""
        adds = self._architecture in ("gemma2", "gemma3") or self._decoder.delta_key_heads > 0
        return float(adds and stem.endswith("norm"))

    def order(self, stem: str, rows: int) -> Order:
        """Llama's files make neighbours of the two rows that RoPE turns together."""
        if self._architecture in ("llama", "mistral3") and stem.endswith(("attn_q", "attn_k")):
            pairs = np.arange(rows).reshape(-1, self._decoder.head_dim // 2, 2)
            return pairs.transpose(0, 2, 1).ravel()
        return slice(None)


def _kind_of(name: str) -> str:
    """A tensor's name without its layer."""
    return re.sub(r"^blk\.\d+\.", "", name)
