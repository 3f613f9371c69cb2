"""The code in the last release's user docs, run on the CPU with small inputs.

test_examples.py runs its examples, and test_release_names.py checks what its docs only name.
"""

import contextlib
import functools
import io
import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import qmill
from qmill._cli import main
from qmill._cli.parser import parse
from qmill._engine import Engine, LoadOptions
from support.adapters import adapt
from support.attention import indices, plain_attention, rotated
from support.blocks import decode, random_matrix, row_error
from support.checkpoints import load_reference
from support.gguf_files import finish
from support.grouped_models import quantize
from support.requests import tokens_of
from test_diffusers import TOLERANCE, flux_inputs, relative_error, through_gguf
from test_examples import BUILD, RELEASE, ROOT, output_of

SNIPPETS = dict(
    re.findall(r"^## (.+)\n\n```\w+\n([^`]+)```$", (RELEASE / "snippets.md").read_text(), re.M)
)
ON_THE_CPU = {'"cuda"': '"cpu"', "Device::cuda()": "Device::cpu()"}
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A CPU rounds a product's activations to 8 bits, which errs by under 4 / 127 / 12^0.5.
ROUNDING = 4 / 127 / 12**0.5
BF16_ROUNDING = 2**-8


def snippet(name, edits=None):
    code = SNIPPETS[name]
    for old, new in (ON_THE_CPU | (edits or {})).items():
        code = code.replace(old, new)
    return code


def run(name, edits=None, /, **variables):
    """Gives the variables that a snippet leaves."""
    variables |= {"np": np, "qmill": qmill, "torch": torch}
    with torch.no_grad():
        exec(compile(snippet(name, edits), name, "exec"), variables)
    return SimpleNamespace(**variables)


def outputs_of_commands(name, monkeypatch, edits=None, typed=""):
    outputs = []
    for line in re.findall(r"^qmill (.*)", snippet(name, edits), re.M):
        monkeypatch.setattr("sys.stdin", Terminal(typed))
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            assert main([*shlex.split(line), "--device", "cpu"]) == 0
        outputs.append(stdout.getvalue())
    return outputs


class Terminal(io.StringIO):
    def isatty(self):
        return True


def matrix(format, rows, cols):
    """Random blocks, and their values."""
    blocks = random_matrix(np.random.default_rng(rows + cols), format, rows, cols)
    return blocks, torch.from_numpy(decode(blocks, format)).double()


def grouped_layer(layout):
    """Its tensors, and a dense layer with their values."""
    dense = nn.Linear(256, 64, bias=False).requires_grad_(False)
    return quantize(dense, layout, group_size=128), dense


def run_grouped(name, layout, **variables):
    """Runs a snippet that reads the same variables as GPTQ's and as AWQ's, for one of the two."""
    other = "from_awq" if layout == "gptq" else "from_gptq"
    [line] = [line for line in SNIPPETS[name].splitlines() if other in line]
    tensors, dense = grouped_layer(layout)
    return run(name, {line: ""} | variables.pop("edits", {}), **tensors, **variables), dense


@pytest.fixture(autouse=True)
def _workplace(tiny, tiny_gguf, tmp_path, monkeypatch):
    """A folder in which the snippets' names of models exist, so that none asks the hub."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    Path(HUB_NAME).parent.mkdir()
    Path(HUB_NAME).symlink_to(tiny)
    Path("model.gguf").symlink_to(tiny_gguf)


def greedy_answer(prompt, path, max_tokens, **options):
    return "".join(qmill.Model(path, "cpu", **options).generate(prompt, max_tokens, 0))


def test_the_readmes_commands(monkeypatch):
    edits = {
        "Q8_0": "Q8_0 -n 8 --temp 0",
        '?"': '?" -n 8 --temp 0',
        "bench model.gguf": "bench model.gguf -p 16 -n 4",
    }
    chat, answer, bench = outputs_of_commands("README 2", monkeypatch, edits, typed="Hi\n/exit\n")
    assert greedy_answer("Hi", HUB_NAME, 8, quant="Q8_0") in chat
    assert answer == greedy_answer("Why is the sky blue?", "model.gguf", 8) + "\n"
    assert re.findall(r"^\| (\w+\d) ", bench, re.M) == ["pp16", "tg4"]


def test_the_bench_command(monkeypatch):
    [line] = SNIPPETS["cli 1"].splitlines()
    assert parse(shlex.split(line)[1:]).parallel == [1, 32]
    smaller = {"512,2048": "8,16", "128": "4", "4096": "64", "1,32": "1,2"}
    [printed] = outputs_of_commands("cli 1", monkeypatch, smaller)
    rows = json.loads(printed)
    assert {(r["n_prompt"], r["n_gen"], r["n_depth"], r["n_parallel"]) for r in rows} == {
        (*lengths, depth, parallel)
        for lengths in [(8, 0), (16, 0), (0, 4)]
        for depth in (0, 64)
        for parallel in (1, 2)
    }
    assert all(row["avg_ts"] > 0 and row["stddev_ts"] >= 0 for row in rows)


def test_the_command_with_an_adapter(tiny, monkeypatch):
    adapt(load_reference(tiny), "my-adapter")
    [answer] = outputs_of_commands("models 1", monkeypatch, {'"Hello"': '"Hello" -n 8 --temp 0'})
    assert answer == greedy_answer("Hello", "model.gguf", 8, lora="my-adapter") + "\n"
    assert answer != greedy_answer("Hello", "model.gguf", 8) + "\n"


def test_a_model_generates(capsys):
    model = run("README 3").model
    assert capsys.readouterr().out == "".join(model.generate("Why is the sky blue?", 64, 0)) != ""
    assert run("python 1", path="model.gguf").model.context == 512


def test_a_gguf_tensor_becomes_a_weight():
    blocks, values = matrix("Q4_K", 16, 256)
    writer = gguf.GGUFWriter("matrices.gguf", "llama")
    for name in ("first", "second"):
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    finish(writer)
    y = run("python 2", {"model.gguf": "matrices.gguf"}).y
    assert row_error(y, values.sum(1).expand(4, -1)) < ROUNDING


def test_matmul():
    blocks, w = matrix("Q4_K", 64, 256)
    (gate_up_blocks, gate_up), (down_blocks, down) = (
        matrix("Q8_0", 128, 256),
        matrix("Q8_0", 32, 64),
    )
    x, norm, residual = torch.randn(3, 256), torch.rand(256) + 0.5, torch.randn(3, 32)
    left = run(
        "matmul 1",
        blocks=blocks,
        x=x,
        norm=norm,
        residual=residual.clone(),
        gate_up=qmill.Weight.from_gguf(gate_up_blocks, "Q8_0", "cpu"),
        down=qmill.Weight.from_gguf(down_blocks, "Q8_0", "cpu"),
    )
    assert row_error(left.y, x.double() @ w.T) < ROUNDING
    z = nn.functional.rms_norm(x, [256], norm, 1e-5).double() @ gate_up.T
    assert row_error(left.h, nn.functional.silu(z[:, ::2]) * z[:, 1::2]) < 2 * ROUNDING
    # h has heavier tails than ROUNDING assumes. Each value is off by at most half its run's step.
    h = left.h.double()
    half_steps = h.view(3, -1, 32).abs().amax(2).repeat_interleave(32, 1) / 254
    assert ((left.residual - residual - h @ down.T).abs() < half_steps @ down.abs().T).all()

    call = snippet("matmul 3", {"wgmma": "auto"}).splitlines()[0].removeprefix(">>> ")
    assert "tiles" in eval(call, vars(left))


def test_experts():
    experts, width, hidden = 8, 256, 256
    (gate_blocks, gate), (up_blocks, up), (down_blocks, down) = (
        (part.reshape(-1, width, part.shape[1])[:experts] for part in matrix("Q4_K", rows, hidden))
        for rows in (8 * width, 9 * width, 10 * width)
    )
    x, logits = torch.randn(3, hidden), torch.randn(3, experts)
    y = run(
        "python 3",
        {'"Q4_K"': '"Q4_K", "cpu"'},
        gate_blocks=gate_blocks,
        up_blocks=up_blocks,
        down=qmill.Weight.from_gguf(down_blocks, "Q4_K", "cpu"),
        experts=experts,
        width=width,
        x=x,
        logits=logits,
    ).y
    h = nn.functional.silu(x.double() @ gate.mT) * (x.double() @ up.mT)
    expected = torch.einsum("te,etn->tn", logits.double().softmax(1), h @ down.mT)
    assert row_error(y, expected) < 3 * ROUNDING


@pytest.mark.parametrize("layout", ["gptq", "gemm"])
def test_gptq_and_awq_weights(layout):
    left, dense = run_grouped("formats 1", layout)
    np.testing.assert_array_equal(left.w.to_numpy(), dense.weight)
    for name in ("qweight", "qzeros", "scales"):
        np.testing.assert_array_equal(left.tensors[name], getattr(left, name))


def test_attention():
    left = run("attention 1", {"2, 4096, 8": "1, 1100, 1"})
    inputs = (left.q.double(), left.k.double(), left.v.double())
    expected = plain_attention(*inputs, True, window=1024, soft_cap=30)
    assert row_error(left.out.double(), expected) < BF16_ROUNDING


def rotated_attention(qkv, base):
    """One sequence's rows of 32 query heads and 8 KV heads of 128, in float64."""
    angles = torch.arange(len(qkv))[:, None] * base ** (-torch.arange(0, 128, 2).double() / 128)
    q, k, v = qkv.double().split([32, 8, 8], 1)
    return plain_attention(rotated(q, angles)[None], rotated(k, angles)[None], v[None], True)[0]


def one_sequence(tokens):
    return (indices(values, "cpu") for values in ([[0]], [tokens], [0, tokens]))


def test_the_cache():
    qkv, (page_table, lengths, row_starts) = torch.randn(5, 48, 128), one_sequence(5)
    out = run(
        "attention 2",
        {'"int8"': '"int8", device="cpu"', "500000": '500000, device="cpu"'},
        qkv=qkv.flatten(1),
        page_table=page_table,
        lengths=lengths,
        row_starts=row_starts,
    ).out
    # The cache rounds keys and values as a CPU rounds activations.
    assert row_error(out, rotated_attention(qkv, 500000).flatten(1)) < 2 * ROUNDING


def test_prepare_qkv():
    qkv, bias = torch.randn(5, 48, 128).bfloat16(), torch.randn(48, 128) / 4
    table, lengths, starts = one_sequence(5)
    out = run(
        "attention 3",
        qkv=qkv.clone(),
        bias=bias,
        table=table,
        lengths=lengths,
        starts=starts,
        rope=qmill.Rope(128, device="cpu"),
        cache=qmill.KvCache(1, 8, 128, "bf16", device="cpu"),
    ).out
    # Queries, keys, values and the output are each rounded.
    assert row_error(out.double(), rotated_attention(qkv + bias, 10000)) < 4 * BF16_ROUNDING


def test_convert():
    qkv, rows = torch.randint(-128, 128, (3, 48, 16)).char(), indices([[0, 1], [2, -1]], "cpu")
    scale, bias, gains = torch.rand(1), torch.randn(8, 16), torch.randn(2, 1, 8, 16)
    attended = torch.randn(2, 8, 2, 16)
    left = run(
        "attention 4",
        qkv=qkv,
        rows=rows,
        scale=scale,
        bias=bias,
        gains=gains,
        attended=attended,
        keys=torch.empty(2, 8, 2, 16),
        packed=torch.empty(3, 8, 16),
    )
    expected = (qkv[rows.long(), 32:40] * scale + bias) * gains * (rows >= 0)[..., None, None]
    torch.testing.assert_close(left.keys.transpose(1, 2), expected)
    assert torch.equal(left.packed, attended.transpose(1, 2).flatten(0, 1)[:3])


def test_the_rg_lru_after_its_convolution():
    x, gate_x, gate_a = torch.randn(3, 2, 5, 16)
    weight, bias, decay_param = torch.randn(16, 4), torch.randn(16), torch.randn(16)
    left = run(
        "recurrence 1",
        x=x,
        gate_x=gate_x,
        gate_a=gate_a,
        weight=weight,
        bias=bias,
        decay_param=decay_param,
        batch=2,
        channels=16,
        first_call=True,
    )
    padded = nn.functional.pad(x.mT, (3, 0))
    convolved = nn.functional.conv1d(padded, weight[:, None], bias, groups=16).mT.double()
    a = torch.exp(-8 * nn.functional.softplus(decay_param.double()) * gate_a.double().sigmoid())
    u = convolved * gate_x.double().sigmoid()
    states = [u[:, 0]]
    for t in range(1, 5):
        states.append(a[:, t] * states[-1] + (1 - a[:, t] ** 2).sqrt() * u[:, t])
    torch.testing.assert_close(left.out, torch.stack(states, 1).float())


@pytest.mark.parametrize("layout", ["gptq", "gemm"])
def test_each_way_to_make_a_linear_layer(layout):
    blocks, values = matrix("Q4_K", 64, 256)
    plain, bias, x = nn.Linear(256, 64), torch.randn(64), torch.randn(3, 256)
    left, grouped = run_grouped(
        "pytorch 1",
        layout,
        edits={"layer = ": "layers[len(layers)] = "},
        layers={},
        dense=plain,
        blocks=blocks,
        bias=bias,
        weight=qmill.Weight.from_gguf(blocks, "Q4_K", "cpu"),
    )
    of_blocks = x.double() @ values.T + bias
    expected = [plain(x).detach(), of_blocks, grouped(x) + bias * (layout == "gptq"), of_blocks]
    for layer, y in zip(left.layers.values(), expected, strict=True):
        assert row_error(layer(x), y) < 2**0.5 * ROUNDING  # `from_linear` rounds its weights too.


def test_parallel_layers(tmp_path, monkeypatch):
    (up_blocks, up), (down_blocks, down) = matrix("Q4_K", 512, 256), matrix("Q6_K", 32, 512)
    x, gelu = torch.randn(3, 256), nn.functional.gelu
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        y = run("pytorch 4", up_blocks=up_blocks, down_blocks=down_blocks, x=x, gelu=gelu).y
    finally:
        dist.destroy_process_group()
    assert row_error(y, gelu(x.double() @ up.T) @ down.T) < 2 * ROUNDING


def test_transformers(tiny):
    ids, edits = (
        torch.tensor([[5, 6, 7]]),
        {'.gguf")': '.gguf", "cpu")', "model.gen": "y = model.gen"},
    )
    left = run("pytorch 2", edits, input_ids=ids)
    assert torch.equal(left.y, load_reference(tiny).generate(ids, max_new_tokens=64))


@pytest.mark.parametrize("name", ["README 4", "pytorch 3"])
@torch.no_grad()
def test_diffusers(name, tmp_path):
    import diffusers

    flux = diffusers.FluxTransformer2DModel
    sizes = {"attention_head_dim": 32, "joint_attention_dim": 64, "pooled_projection_dim": 32}
    counts = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    folder, inputs = tmp_path / "flux", flux_inputs()
    stock = through_gguf(flux(**sizes, **counts, axes_dims_rope=(8, 12, 12)), folder)
    expected = stock(**inputs).sample
    # Without `config`, diffusers would ask the hub for that of the real Flux.
    load = functools.partial(flux.from_single_file, config=str(folder))
    left = run(
        name,
        {"flux1-dev-Q4_K_S.gguf": str(folder / "model.gguf"), "bfloat16": "float32"},
        FluxTransformer2DModel=SimpleNamespace(from_single_file=load),
        GGUFQuantizationConfig=diffusers.GGUFQuantizationConfig,
        pipe=SimpleNamespace(transformer=stock),
    )
    converted = getattr(left, "transformer", stock)
    assert isinstance(converted.proj_out, qmill.torch.Linear)
    assert relative_error(converted(**inputs).sample, expected) < TOLERANCE


def test_cpp(tiny_gguf):
    if not (BUILD / "libqmill.so").exists():
        pytest.skip("needs the whole build, as `make test` makes it")
    for name in ("formats 2", "matmul 2", "models 2"):
        Path(f"{name.replace(' ', '-')}.inc").write_text(snippet(name))
    tensors, dense = grouped_layer("gptq")
    for name, array in tensors.items():
        array.tofile(name)
    headers = ["-std=c++20", "-I.", f"-I{ROOT}/include"]
    library = [f"-L{BUILD}", "-lqmill", f"-Wl,-rpath,{BUILD}"]
    output_of("c++", *headers, RELEASE / "snippets.cpp", *library, "-o", "snippets")
    sums, tokens = (line.split() for line in output_of("./snippets").splitlines())
    np.testing.assert_allclose(np.array(sums, float), dense.weight.sum(1), atol=1e-4)
    engine = Engine(tiny_gguf, LoadOptions("cpu"))
    assert list(map(int, tokens)) == tokens_of(engine, [5, 6, 7], 100, ignore_eos=True)
