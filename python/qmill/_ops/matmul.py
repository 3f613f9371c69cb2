"""The product with a quantized weight."""

from collections.abc import Mapping
from typing import Any

from qmill._frameworks import DType, Tensor, export_output, export_strided, framework_of
from qmill._native import kernels, library, without_kernels
from qmill._ops.tracing import is_tracing, traceable
from qmill._options import ACTIVATIONS, PATHS, PRECISIONS, choice, real
from qmill._records import records
from qmill._weight import Weight

Adapter = tuple[Weight, Weight]


@traceable(writes=("out",))
def matmul(
    x: Tensor,
    w: Weight,
    *,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-5,
    lora: Adapter | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    out_dtype: DType | None = None,
    path: str = "auto",
    precision: str = "16-bit",
) -> Tensor:
    """`x @ w.T`: [..., K] -> [..., N], summed in float32, with its neighbours fused in. In order:

    - `norm_weight`, float32 [K], applies an RMS norm to `x`.
    - `lora` is (a [rank, K], b [N, rank]), and makes the weight `w + b @ a`.
    - `bias` is float32 [N], or [tokens, N].
    - `activation`, "silu" or "gelu_tanh", gives `act(z[..., 0::2]) * z[..., 1::2]`.
    - `out` takes the result, or with `accumulate` has it added. It may be a slice of columns.

    `x` is float32, float16 or bfloat16, on `w`'s device, with any strides; or what
    `quantize_activations` gave. The output has `x`'s type (float32 if that is quantized), unless
    `out_dtype` names another of `x`'s framework. `path` forces a GPU kernel: "stream", "wgmma" or
    "int8". On a Hopper GPU, `precision` "native" lets many tokens meet FP8 and I8 weights in the
    weights' own type, and "int8" also lets them meet any other weights in int8.

    A Torch tensor on a GPU is multiplied on the current stream without waiting, so a CUDA graph
    can capture the call.
    """
    framework = framework_of("matmul: x", x)
    shape = _output_shape(x, w, activation)
    if out is not None:
        y = export_output("matmul: out", out)
        if tuple(out.shape) != shape or out_dtype is not None:
            raise ValueError(
                f"matmul: out has shape {list(out.shape)}, and must be {list(shape)} "
                "and come without out_dtype"
            )
    elif accumulate:
        raise ValueError("matmul: accumulate adds to out, which is missing")
    else:
        quantized = x.shape[-1] != w.shape[1]
        y = framework.empty(x, shape, "float32" if quantized and out_dtype is None else out_dtype)
    call = records.MatmulCall(
        x=framework.export(framework.rows(x)),
        w=w._record,
        out=y,
        bias=export_strided("matmul: bias", bias),
        norm_weight=export_strided("matmul: norm_weight", norm_weight),
        norm_eps=real("matmul: norm_eps", norm_eps),
        lora=None if lora is None else _adapter(lora),
        activation=0
        if activation is None
        else choice("matmul: activation", activation, ACTIVATIONS),
        accumulate=bool(accumulate),
        path=choice("matmul: path", path, PATHS),
        precision=choice("matmul: precision", precision, PRECISIONS),
    )
    kernels().matmul(call)
    return framework.result(x, y) if out is None else out


def matmul_chain(*products: Mapping[str, Any]) -> None:
    """Calls `matmul` with each mapping's keyword arguments in turn. Each must have an `out`.

    Knowing what follows, a product prefetches the next one's weight. Where one reads the float32
    `out` of the one before, a Hopper GPU ends the first and begins the second in one kernel.
    """
    if any(product.get("out") is None for product in products):
        raise ValueError("matmul_chain: each product must have an out")
    if is_tracing() or not all(map(_reads_in_place, products)):
        for product in products:
            matmul(**product)
        return
    with without_kernels() as launches:
        for product in products:
            matmul(**product)
    kernels().matmul_chain(tuple(call for (call,) in launches))


def _reads_in_place(product: Mapping[str, Any]) -> bool:
    """Whether `matmul` copies no input. It would do so before the earlier products have run."""
    inputs = [product.get(name) for name in ("x", "bias", "norm_weight")]
    return all(x is None or framework_of("matmul: each input", x).rows(x) is x for x in inputs)


def describe_matmul(x: Tensor, w: Weight, *, path: str = "auto", precision: str = "16-bit") -> str:
    """The kernel and work split that `matmul` would use, as a line for people to read."""
    with without_kernels() as launches:
        matmul(x, w, out_dtype="float32", path=path, precision=precision)
    return str(library().describe_matmul(*launches[0]))


@traceable()
def quantize_activations(
    x: Tensor, *, norm_weight: Tensor | None = None, norm_eps: float = 1e-5
) -> Tensor:
    """Rounds `x`, [..., K], to 8 bits in runs of 32, once for several calls of `matmul`.

    The result is uint8 [..., row_bytes], in a layout that is private to the device and the release.
    It suits weights in block formats. `norm_weight` applies `matmul`'s norm first.
    """
    framework = framework_of("quantize_activations: x", x)
    if len(x.shape) == 0:
        raise ValueError("quantize_activations: x has no axis")
    row_bytes = library().quantized_row_bytes(framework.on_gpu(x), int(x.shape[-1]))
    out = framework.empty(x, (*x.shape[:-1], row_bytes), "uint8")
    weight = export_strided("quantize_activations: norm_weight", norm_weight)
    eps = real("quantize_activations: norm_eps", norm_eps)
    kernels().quantize_activations(framework.export(framework.rows(x)), weight, eps, out)
    return framework.result(x, out)


def _output_shape(x: Tensor, w: Weight, activation: str | None) -> tuple[int, ...]:
    rows, cols = _matrix("w", w).shape
    shape = tuple(x.shape)
    # The library checks the width of quantized rows.
    if shape[-1:] != (cols,) and not (shape and str(x.dtype).endswith("uint8")):
        raise ValueError(f"matmul: x has shape {list(shape)}, and w takes {cols} columns")
    return (*shape[:-1], rows if activation is None else rows // 2)


def _matrix(name: str, w: Weight) -> Weight:
    if not isinstance(w, Weight):
        raise ValueError(f"matmul: {name} is a {type(w).__name__}, and must be a qmill.Weight")
    if len(w.shape) != 2:
        raise ValueError(
            f"matmul: {name} has shape {list(w.shape)}; for experts, use expert_matmul"
        )
    return w


def _adapter(lora: Adapter) -> object:
    if not isinstance(lora, tuple | list) or len(lora) != 2:
        raise ValueError("matmul: lora must be a pair of weights (a, b)")
    a, b = (_matrix("each of lora", w)._record for w in lora)
    return records.Lora(a=a, b=b)
