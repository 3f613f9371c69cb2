"""All that comes between the QKV projection and attention, as one op."""

from qmill._frameworks import Tensor, export_input, export_named, export_output
from qmill._native import kernels
from qmill._ops.kv_cache import KvCache, head_norm_record
from qmill._ops.rope import Rope, rope_record
from qmill._ops.tracing import traceable
from qmill._options import integer
from qmill._records import records


@traceable(writes=("out", "cache"))
def prepare_qkv(
    qkv: Tensor,
    out: Tensor,
    kv_heads: int,
    lengths: Tensor,
    row_starts: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    value_norm: Tensor | None = None,
    norm_eps: float = 1e-6,
    rope: Rope | None = None,
    positions: Tensor | None = None,
    frequencies: Tensor | None = None,
    rope_table: Tensor | None = None,
    query_factors: Tensor | None = None,
    cache: KvCache | None = None,
    page_table: Tensor | None = None,
    caches_unrotated: bool = False,
    out_scale: Tensor | None = None,
) -> Tensor:
    """Adds a bias to new tokens, norms and rotates them, and writes them to `out` and `cache`.

    `qkv` is [tokens, heads + 2 * kv_heads, head_dim], and float32 `bias` is like one token. `out`,
    which is returned, has all those heads or the queries' alone, and may be those very heads of
    `qkv`. It has any type that `convert` writes, and is multiplied by float32 `out_scale` [1].

    Float32 `frequencies` [1 or sequences, pairs], in radians a position, replace those of `rope`.
    Float32 `rope_table` [1 or sequences, positions, pairs, 2] gives the cosines and sines of the
    positions that it has. With `caches_unrotated`, the cache gets the keys from before `rope`. The
    other arguments are those of `KvCache.self_attention`.
    """
    if not isinstance(cache, KvCache | None):
        raise ValueError(f"prepare_qkv: cache is a {type(cache).__name__}, and must be a KvCache")
    op = "prepare_qkv"
    batch = records.SequenceBatch(
        lengths=export_input("prepare_qkv: lengths", lengths),
        **export_named(op, row_starts=row_starts, page_table=page_table, positions=positions),
    )
    args = records.PrepareQkvArgs(
        qkv=export_input("prepare_qkv: qkv", qkv),
        out=export_output("prepare_qkv: out", out),
        kv_heads=integer("prepare_qkv: kv_heads", kv_heads),
        cache=None if cache is None else cache._record,
        caches_unrotated=bool(caches_unrotated),
        batch=batch,
        norm=head_norm_record(op, query_norm, key_norm, value_norm, norm_eps),
        rope=rope_record(op, rope),
        **export_named(
            op,
            bias=bias,
            query_factors=query_factors,
            frequencies=frequencies,
            rope_table=rope_table,
            out_scale=out_scale,
        ),
    )
    kernels().prepare_qkv(args)
    return out
