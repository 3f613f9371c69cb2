"""Times qmill inside PyTorch: a Flux-sized diffusers transformer, and the host's cost of a call.

The transformer has random Q4_K weights and takes 4096 image and 512 text tokens. It runs eagerly in
three ways: on diffusers' own GGUF layers, converted to qmill, and expanded to bfloat16.
"""

import statistics
import time
from collections.abc import Callable

import diffusers
import gguf
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter, dequantize_gguf_tensor
from harness import Report, argument_parser, check
from torch import nn

import qmill.diffusers
from qmill.torch import Linear

IMAGE_TOKENS, TEXT_TOKENS = 4096, 512
TOLERANCE = 0.1  # Against bfloat16, whose own roundings add up over 57 blocks.


def random_q4_k(rows: int, cols: int) -> GGUFParameter:
    """Values with a mean near 0 and a deviation near 1 / sqrt(cols)."""
    blocks = torch.randint(256, (rows, cols // 256, 144), dtype=torch.uint8, device="cuda")
    scales = torch.tensor([1, 7.5], device="cuda") / 260 / cols**0.5
    blocks[..., :4] = scales.half().view(torch.uint8)
    return GGUFParameter(blocks.flatten(1), quant_type=gguf.GGMLQuantizationType.Q4_K)


def flux(linear_of: Callable[[GGUFParameter, torch.Tensor], nn.Module]) -> nn.Module:
    """The same weights at each call. `linear_of(blocks, bias)` makes each quantized layer."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel().bfloat16()
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and module.in_features % 256 == 0:
            bias = torch.randn(module.out_features, device="cuda").bfloat16() / 50
            model.set_submodule(name, linear_of(random_q4_k(*module.weight.shape), bias))
        elif hasattr(module, "reset_parameters"):
            module.to_empty(device="cuda").reset_parameters()
    return model.eval()


def gguf_linear(blocks: GGUFParameter, bias: torch.Tensor) -> nn.Module:
    layer = GGUFLinear(*blocks.quant_shape[::-1], True, torch.bfloat16, device="meta")
    layer.weight, layer.bias = blocks, nn.Parameter(bias)
    return layer


def dense_linear(blocks: GGUFParameter, bias: torch.Tensor) -> nn.Module:
    layer = nn.Linear(*blocks.quant_shape[::-1], device="meta")
    layer.weight = nn.Parameter(dequantize_gguf_tensor(blocks).bfloat16())
    layer.bias = nn.Parameter(bias)
    return layer


def milliseconds(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000


def time_flux(report: Report) -> None:
    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda").bfloat16()

    inputs = {
        "hidden_states": randn(1, IMAGE_TOKENS, 64),
        "encoder_hidden_states": randn(1, TEXT_TOKENS, 4096),
        "pooled_projections": randn(1, 768),
        "timestep": randn(1).sigmoid(),
        "img_ids": 16 * randn(IMAGE_TOKENS, 3),
        "txt_ids": 0 * randn(TEXT_TOKENS, 3),
    }
    outputs = []

    def measure(name: str, model: nn.Module) -> None:
        outputs.append(model(**inputs).sample)
        check(name, outputs[-1], outputs[0], TOLERANCE)
        times = [milliseconds(lambda: model(**inputs)) for _ in range(5)]
        report.add(
            {
                "Flux": name,
                "ms": statistics.median(times),
                "spread": max(times) - min(times),
                "GB of weights": sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
                / 1e9,
            }
        )

    measure("bfloat16", flux(dense_linear))
    model = flux(gguf_linear)
    measure("diffusers' GGUF layers", model)
    measure("qmill", qmill.diffusers.convert(model))


def time_host(report: Report) -> None:
    """The layers are so small that the GPU keeps up with the host. The last takes two launches."""
    for width, tokens in ((256, 1), (256, 512), (1024, 512)):
        blocks, bias = random_q4_k(width, width), torch.zeros(width, device="cuda").bfloat16()
        layers = {
            "qmill": Linear.from_gguf(blocks.as_tensor(), "Q4_K", bias),
            "nn.Linear": dense_linear(blocks, bias),
        }
        x = torch.randn(1, tokens, width, device="cuda").bfloat16()
        times = {f"{name} us": host_microseconds(layer, x) for name, layer in layers.items()}
        report.add({"tokens in an eager call": tokens, "width": width, **times})


def host_microseconds(layer: nn.Module, x: torch.Tensor, calls: int = 200) -> float:
    times = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            layer(x)
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


@torch.no_grad()
def main() -> None:
    report = Report(argument_parser(__doc__).parse_args().json)
    time_host(report)
    time_flux(report)


if __name__ == "__main__":
    main()
