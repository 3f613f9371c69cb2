"""The paged cache of keys and values, and attention over it."""

from collections.abc import Sized
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import numpy.typing as npt

from qmill._frameworks import (
    DType,
    Tensor,
    export_input,
    export_named,
    export_required,
    export_strided,
    framework_of,
    torch_view,
)
from qmill._native import ffi, kernels, library, resolve_device
from qmill._ops.attention import attend
from qmill._ops.attention_rules import Rules, rules_record
from qmill._ops.rope import Rope, rope_record
from qmill._ops.tracing import traceable
from qmill._options import integer, real
from qmill._records import records

if TYPE_CHECKING:
    from typing_extensions import Unpack

# In the order of C++'s `RowHeads`. Each letter after the first is a head for each KV head.
_ROW_HEADS = ("qkv", "qk", "q")


def find_shared_prefixes(page_table: Tensor, lengths: Tensor) -> tuple[npt.NDArray[np.int32], int]:
    """Finds the sequences whose rows of `page_table` start with the same pages.

    Both tensors are on the CPU, and describe a step in which each sequence brings one token. Gives
    the table for `KvCache.self_attention`'s `shared_prefixes`, and how many keys fewer that call
    then reads. The table stays true while the sequences grow.
    """
    table, spared = library().find_shared_prefixes(
        export_input("find_shared_prefixes: page_table", page_table),
        export_input("find_shared_prefixes: lengths", lengths),
    )
    return np.array(np.from_dlpack(table), np.int32), int(spared)


class KvCache:
    """One layer's keys and values, in pages of `PAGE_TOKENS` slots that the caller hands out.

    Slot s is row `s % PAGE_TOKENS` of page `s // PAGE_TOKENS`. A sequence's token t lies in row
    `t % PAGE_TOKENS` of page `page_table[sequence, t // PAGE_TOKENS]`. All indices are int32.

    `kv_type` is f16, bf16, int8, fp8 or nvfp4. If it is one of the last three, `value_type` may be
    another of them, and each head of each token gets the scale that just covers it, unless
    `fixed_scales` gives those of the keys and of the values.
    """

    PAGE_TOKENS = 64
    _record: object
    _FIELD_TYPES: ClassVar = {
        "keys": "Tensor",
        "values": "Tensor",
        "key_type": "str",
        "value_type": "str",
        "key_scale": "float",
        "value_scale": "float",
        "head_dim": "int",
    }

    def __init__(
        self,
        pages: int,
        kv_heads: int,
        head_dim: int,
        kv_type: str = "f16",
        *,
        value_type: str | None = None,
        fixed_scales: tuple[float, float] | None = None,
        device: object = "auto",
    ) -> None:
        shape = [
            integer(f"KvCache: {name}", count)
            for name, count in [("pages", pages), ("kv_heads", kv_heads), ("head_dim", head_dim)]
        ]
        types = [str(kv_type), str(value_type or kv_type)]
        scales = [0.0, 0.0]
        if fixed_scales is not None:
            if not isinstance(fixed_scales, Sized) or len(fixed_scales) != 2:
                raise ValueError(f"KvCache: fixed_scales is {fixed_scales!r}, and must be a pair")
            scales = [real("KvCache: each of fixed_scales", scale) for scale in fixed_scales]
            if 0 in scales:  # The library takes 0 for none.
                raise ValueError(f"KvCache: fixed_scales is {fixed_scales}, and must be positive")
        where = ffi().device(resolve_device(device))
        memory = [library().allocate_pages(name, *shape, where) for name in types]
        self._head_shape = (shape[1], shape[2])
        settings = (*types, *scales, shape[2])
        self._record = ffi().Array(self._over(*memory, *settings)._record)
        self._fields = (*map(torch_view, memory), *settings)
        library().check_cache(self._record)

    @classmethod
    def _over(cls, *fields: Any) -> "KvCache":
        """From another's `_fields`, which are those of its `_record` as Torch sees them."""
        cache = cls.__new__(cls)
        cache._head_shape = (fields[0].shape[1], fields[-1])
        cache._fields = fields
        cache._record = records.KvCache(**dict(zip(cls._FIELD_TYPES, fields, strict=True)))
        return cache

    @traceable("cache_self_attention", writes=("self",))
    def self_attention(
        self,
        qkv: Tensor,
        page_table: Tensor,
        lengths: Tensor,
        row_starts: Tensor | None = None,
        *,
        row_heads: str = "qkv",
        rope: Rope | None = None,
        positions: Tensor | None = None,
        query_norm: Tensor | None = None,
        key_norm: Tensor | None = None,
        value_norm: Tensor | None = None,
        norm_eps: float = 1e-6,
        query_factors: Tensor | None = None,
        settled: bool = False,
        max_new_tokens: int = 0,
        shared_prefixes: Tensor | None = None,
        **rules: "Unpack[Rules]",
    ) -> Tensor:
        """Norms, rotates and appends new tokens, and returns their causal attention.

        A row of `qkv` holds the query heads, then the key heads, then the value heads; one of the
        output has the query heads alone. Sequence s brings the rows from `row_starts[s]` up to
        `row_starts[s + 1]`, or else row s, and `lengths[s]` counts them too. With `row_heads` "qk"
        a row has no values, and the key heads also serve as those. With "q" it has the queries
        alone, and the cache already holds the tokens.

        `positions` [tokens] or [tokens, 3] replace the tokens' own for `rope`. `query_norm`,
        `key_norm` and `value_norm` are float32 [head_dim] weights of an RMS norm over each head.
        Entry t of float32 `query_factors` multiplies the queries of token t. `settled` promises
        that no kernel which may still be running writes the cache or the indices, which makes
        decoding faster. A positive `max_new_tokens` promises that no sequence brings more, which
        spares a GPU two kernels if it is small. `shared_prefixes` is the table of
        `find_shared_prefixes`, on the cache's device. `rules` are the options of `qmill.attention`.
        """
        framework = framework_of("self_attention: qkv", qkv)
        kv_heads, head_dim = self._head_shape
        if row_heads not in _ROW_HEADS:
            raise ValueError(f"self_attention: row_heads is {row_heads!r}: use qkv, qk or q")
        members = len(row_heads) - 1
        if (
            len(qkv.shape) != 2
            or qkv.shape[1] % head_dim
            or qkv.shape[1] <= members * kv_heads * head_dim
        ):
            raise ValueError(
                f"self_attention: qkv has shape {list(qkv.shape)}, and must be "
                f"[tokens, (heads + {members} * {kv_heads}) * {head_dim}]"
            )
        heads = qkv.shape[1] // head_dim - members * kv_heads
        out = framework.empty(qkv, (qkv.shape[0], heads * head_dim), None)
        op = "self_attention"
        batch = records.SequenceBatch(
            **export_required(op, page_table=page_table, lengths=lengths),
            **export_named(
                op, row_starts=row_starts, positions=positions, shared_prefixes=shared_prefixes
            ),
            settled=bool(settled),
            max_new_tokens=integer("self_attention: max_new_tokens", max_new_tokens),
        )
        args = records.SelfAttentionArgs(
            qkv=export_input("self_attention: qkv", qkv),
            out=out,
            heads=heads,
            row_heads=_ROW_HEADS.index(row_heads),
            cache=self._record,
            batch=batch,
            norm=head_norm_record(op, query_norm, key_norm, value_norm, norm_eps),
            rope=rope_record(op, rope),
            query_factors=export_strided("self_attention: query_factors", query_factors),
            rules=rules_record(op, rules),
        )
        kernels().self_attention(args)
        return framework.result(qkv, out)

    @traceable("cache_attention")
    def attention(
        self,
        q: Tensor,
        page_table: Tensor,
        lengths: Tensor,
        causal: bool = False,
        *,
        query_starts: Tensor | None = None,
        return_lse: bool = False,
        **rules: "Unpack[Rules]",
    ) -> Tensor:
        """`qmill.attention` over the cached tokens. On a GPU `q` has the cache's type, or bfloat16
        if that is quantized."""
        inputs = export_required("attention", q=q, page_table=page_table) | {
            "cache": self._record,
            "key_lengths": export_input("attention: lengths", lengths),
            "query_starts": export_strided("attention: query_starts", query_starts),
        }
        return attend(q, inputs, q.shape[-1:], None, causal, return_lse, rules)

    @traceable("cache_write", writes=("self",))
    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores [tokens, kv_heads, head_dim] in `slots` [tokens], apart from those of -1."""
        tensors = export_required("KvCache.write", slots=slots, keys=keys, values=values)
        kernels().write_cache(records.CacheTokensArgs(cache=self._record, **tensors))

    @traceable("cache_read")
    def read(self, slots: Tensor, dtype: DType = "float32") -> tuple[Tensor, Tensor]:
        """The keys and the values in `slots`, as tensors of its kind."""
        framework = framework_of("KvCache.read: slots", slots)
        shape = (*slots.shape[:1], *self._head_shape)
        keys, values = (framework.empty(slots, shape, dtype) for _ in range(2))
        indices = export_input("KvCache.read: slots", slots)
        kernels().read_cache(
            records.CacheTokensArgs(cache=self._record, slots=indices, keys=keys, values=values)
        )
        return framework.result(slots, keys), framework.result(slots, values)

    @traceable("cache_move", writes=("self",))
    def move(
        self,
        sources: Tensor,
        targets: Tensor,
        *,
        rope: Rope | None = None,
        shifts: Tensor | None = None,
    ) -> None:
        """Slot `targets[i]` takes what slot `sources[i]` held before the call, bit for bit.

        `sources` is [tokens], or [tokens, kv_heads] if heads keep different tokens. With `rope`,
        the keys are turned on by `shifts[i]` positions and stored anew.
        """
        args = records.MoveCacheArgs(
            cache=self._record,
            **export_required("KvCache.move", sources=sources, targets=targets),
            rope=rope_record("KvCache.move", rope),
            shifts=export_strided("KvCache.move: shifts", shifts),
        )
        kernels().move_cache(args)


def head_norm_record(
    op: str,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    value_norm: Tensor | None,
    eps: float,
) -> object:
    eps = real(f"{op}: norm_eps", eps)
    if query_norm is None and key_norm is None and value_norm is None:
        return None
    weights = export_named(op, query_norm=query_norm, key_norm=key_norm, value_norm=value_norm)
    return records.HeadNorm(**weights, eps=eps)
