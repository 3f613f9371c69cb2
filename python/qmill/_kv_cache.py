"""The paged cache of keys and values, and attention over it."""

from typing import TYPE_CHECKING, Any

from qmill._attention import Rules, pack_rules
from qmill._frameworks import Tensor, export_named, framework_of
from qmill._native import ffi, library, resolve_device
from qmill._rope import Rope, rope_arguments

if TYPE_CHECKING:
    from typing_extensions import Unpack


class KvCache:
    """One layer's keys and values, in pages of `PAGE_TOKENS` slots that the caller hands out.

    Slot s is row `s % PAGE_TOKENS` of page `s // PAGE_TOKENS`. A sequence's token t lies in row
    `t % PAGE_TOKENS` of page `page_table[sequence, t // PAGE_TOKENS]`. All indices are int32.

    `kv_type` is f16, bf16, int8, fp8 or nvfp4. If it is one of the last three, `value_type` may be
    another of them, and each head of each token gets the scale that just covers it, unless
    `fixed_scales` gives those of the keys and of the values.
    """

    PAGE_TOKENS = 64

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
        self._head_shape = (kv_heads, head_dim)
        where = ffi().device(resolve_device(device))
        self._arguments: list[object] = []
        for name, scale in zip(
            (kv_type, value_type or kv_type), fixed_scales or (0, 0), strict=True
        ):
            data = library().allocate_pages(name, pages, kv_heads, head_dim, where)
            self._arguments += [data, name, float(scale)]
        self._arguments.append(head_dim)

    def self_attention(
        self,
        qkv: Tensor,
        page_table: Tensor,
        lengths: Tensor,
        row_starts: Tensor | None = None,
        *,
        rope: Rope | None = None,
        positions: Tensor | None = None,
        query_norm: Tensor | None = None,
        key_norm: Tensor | None = None,
        norm_eps: float = 1e-6,
        query_factors: Tensor | None = None,
        settled: bool = False,
        **rules: "Unpack[Rules]",
    ) -> Tensor:
        """Norms, rotates and appends new tokens, and returns their causal attention.

        A row of `qkv` holds the query heads, then the key heads, then the value heads; one of the
        output has the query heads alone. Sequence s brings the rows from `row_starts[s]` up to
        `row_starts[s + 1]`, or else row s, and `lengths[s]` counts them too.

        `positions` [tokens] or [tokens, 3] replace the tokens' own for `rope`. `query_norm` and
        `key_norm` are float32 [head_dim] weights of an RMS norm over each head. Entry t of float32
        `query_factors` multiplies the queries of token t. `settled` promises that no kernel which
        may still be running writes the cache or the indices, which makes decoding faster. `rules`
        are the options of `qmill.attention`.
        """
        framework = framework_of("self_attention: qkv", qkv)
        kv_heads, head_dim = self._head_shape
        if (
            len(qkv.shape) != 2
            or qkv.shape[1] % head_dim
            or qkv.shape[1] <= 2 * kv_heads * head_dim
        ):
            raise ValueError(
                f"self_attention: qkv has shape {list(qkv.shape)}, and must be "
                f"[tokens, (heads + 2 * {kv_heads}) * {head_dim}]"
            )
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        out = framework.empty(qkv, (qkv.shape[0], heads * head_dim), None)
        source, *others = export_named(
            "self_attention",
            qkv=qkv,
            page_table=page_table,
            lengths=lengths,
            row_starts=row_starts,
            positions=positions,
            query_norm=query_norm,
            key_norm=key_norm,
            query_factors=query_factors,
        )
        library().self_attention(
            source,
            out,
            *others,
            heads,
            float(norm_eps),
            bool(settled),
            self._arguments,
            rope_arguments("self_attention", rope),
            pack_rules("self_attention", rules),
        )
        return framework.result(qkv, out)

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
        framework = framework_of("attention: q", q)
        out = framework.empty(q, q.shape, None)
        lse = framework.empty(q, q.shape[:-1], "float32") if return_lse else None
        source, *indices = export_named(
            "attention", q=q, page_table=page_table, lengths=lengths, query_starts=query_starts
        )
        library().attend_to_cache(
            source,
            out,
            lse,
            *indices,
            bool(causal),
            self._arguments,
            pack_rules("attention", rules),
        )
        if lse is None:
            return framework.result(q, out)
        return framework.result(q, out), framework.result(q, lse)

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores [tokens, kv_heads, head_dim] in `slots` [tokens], apart from those of -1."""
        tensors = export_named("KvCache.write", slots=slots, keys=keys, values=values)
        library().copy_cache_tokens(*tensors, self._arguments, False)

    def read(self, slots: Tensor, dtype: Any = "float32") -> tuple[Tensor, Tensor]:
        """The keys and the values in `slots`, as tensors of its kind."""
        framework = framework_of("KvCache.read: slots", slots)
        shape = (*slots.shape[:1], *self._head_shape)
        keys, values = (framework.empty(slots, shape, dtype) for _ in range(2))
        library().copy_cache_tokens(
            *export_named("KvCache.read", slots=slots), keys, values, self._arguments, True
        )
        return framework.result(slots, keys), framework.result(slots, values)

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
        indices = export_named("KvCache.move", sources=sources, targets=targets, shifts=shifts)
        library().move_cache(*indices, self._arguments, rope_arguments("KvCache.move", rope))
