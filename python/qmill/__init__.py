"""Fast kernels and a small engine for quantized transformer inference."""

from qmill._model import Completion, Model
from qmill._native import OutOfMemoryError
from qmill._ops.attention import attention, describe_attention, t5_buckets
from qmill._ops.attention_rules import BlockSparsity
from qmill._ops.context_parallel import (
    cut_sequences,
    gather_heads,
    join_sequences,
    piece_rows,
    scatter_heads,
)
from qmill._ops.experts import (
    batched_matmul,
    describe_expert_matmul,
    expert_feed_forward,
    expert_matmul,
    route,
    routed_feed_forward,
)
from qmill._ops.gather import gather_rows
from qmill._ops.kv_cache import KvCache, find_shared_prefixes
from qmill._ops.matmul import describe_matmul, matmul, matmul_chain, quantize_activations
from qmill._ops.norm import rms_norm
from qmill._ops.prepare_qkv import prepare_qkv
from qmill._ops.recurrence import causal_conv, convolved_delta_rule, gated_delta_rule, rg_lru
from qmill._ops.rope import Rope
from qmill._ops.unfused import convert, softmax
from qmill._weight import Weight

__all__ = [
    "BlockSparsity",
    "Completion",
    "KvCache",
    "Model",
    "OutOfMemoryError",
    "Rope",
    "Weight",
    "attention",
    "batched_matmul",
    "causal_conv",
    "convert",
    "convolved_delta_rule",
    "cut_sequences",
    "describe_attention",
    "describe_expert_matmul",
    "describe_matmul",
    "expert_feed_forward",
    "expert_matmul",
    "find_shared_prefixes",
    "gated_delta_rule",
    "gather_heads",
    "gather_rows",
    "join_sequences",
    "matmul",
    "matmul_chain",
    "piece_rows",
    "prepare_qkv",
    "quantize_activations",
    "rg_lru",
    "rms_norm",
    "route",
    "routed_feed_forward",
    "scatter_heads",
    "softmax",
    "t5_buckets",
]


def __getattr__(name: str) -> str:
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib.metadata  # It is slow to import.

    return importlib.metadata.version(__name__)
