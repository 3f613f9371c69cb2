"""`qmill.torch` in code that was written for Torch's own layers."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import qmill
from qmill.torch import Linear, scaled_dot_product_attention
from qmill.torch._modules import Embedding, Experts
from support.blocks import decode, random_blocks, row_error

ROWS, COLS = 96, 256
BLOCKS = random_blocks(np.random.default_rng(0), "Q4_K", ROWS, COLS)
VALUES = torch.from_numpy(decode(BLOCKS, "Q4_K"))
DATA = Path(__file__).with_name("data")
# A CPU rounds activations to 8 bits, which errs by under 4 / 127 / 12^0.5.
ROUNDING = 4 / 127 / 12**0.5


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def linear(device):
    return Linear.from_gguf(BLOCKS, "Q4_K", torch.randn(ROWS), device)


def error(actual, expected):
    return row_error(actual.detach().double().cpu(), expected.detach().double().cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_describes_itself_as_the_dense_one_does(device, dtype):
    def described(w):
        sizes = w.shape, w.size(), w.size(-1), w.ndim, w.dim(), w.numel(), w.data.shape
        return w.dtype, w.device, w.is_cuda, w.is_meta, w.is_floating_point(), *sizes

    dense = nn.Linear(COLS, ROWS, device=device, dtype=dtype)
    ours = Linear.from_linear(dense)
    assert described(ours.weight) == described(dense.weight)
    ours.weight.half()  # For a tensor this gives a copy, so it must not change the layer.
    assert described(ours.weight) == described(dense.weight)
    assert described(ours.half().weight) == described(dense.half().weight)
    assert described(ours.to("meta").weight) == described(dense.to("meta").weight)


def test_reading_a_weights_type_and_shape_compiles():
    def call(layer, x):
        return layer(x.to(layer.weight.device, layer.weight.dtype)[:, : layer.weight.size(1)])

    layer, x = linear("cpu").bfloat16(), torch.randn(3, COLS + 1)
    ours = torch.compile(call, fullgraph=True, backend="eager")(layer, x)
    assert torch.equal(ours, layer(x[:, :COLS].bfloat16()))


def test_a_layer_has_no_submodules_and_lists_its_bytes_as_a_buffer(device):
    layer = linear(device)
    for other in (layer, copy.deepcopy(layer)):
        assert list(other.modules()) == [other]
        assert {id(b) for b in other.buffers()} == {id(other.weight.packed), id(other.bias)}


def test_tied_layers_share_one_buffer_until_one_gets_another_weight():
    embedding = Embedding(linear("cpu").weight, torch.float32)
    head, ids = Linear(embedding.weight), torch.arange(ROWS)
    model = nn.Sequential(embedding, head)
    for moved in (copy.deepcopy(model), copy.deepcopy(model).to("meta")):
        assert moved[0].weight_bytes is moved[1].weight_bytes is moved[1].weight.packed

    embedding.weight = Linear(qmill.Weight.quantize(0 * VALUES, "Q8_0", "cpu")).weight
    assert not embedding(ids).any()
    assert torch.equal(head.weight.dequantize(), VALUES)


def test_torchs_functions_take_a_weight(device):
    layer, x = linear(device), torch.randn(3, COLS, device=device)
    weight, values = layer.weight, VALUES.to(device)
    assert torch.equal(weight.dequantize(), values)
    assert torch.equal(nn.functional.linear(x, weight, bias=layer.bias), layer(x))
    assert torch.equal(torch.cat([weight, x]), torch.cat([values, x]))
    assert torch.equal(torch.empty_like(values).copy_(weight), values)
    assert torch.equal(x[:, :ROWS] @ weight, x[:, :ROWS] @ values)
    assert error(Linear.from_linear(layer).weight.dequantize(), values) < ROUNDING


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.reset_parameters(),
        lambda layer: nn.init.zeros_(layer.weight),
        lambda layer: layer.weight.data.copy_(VALUES),
        lambda layer: layer.weight.data.__iadd__(VALUES),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: torch.neg(VALUES, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", VALUES),
        lambda layer: setattr(layer, "weight", nn.Parameter(VALUES)),
    ],
)
def test_a_change_to_a_weight_is_refused_rather_than_lost(change):
    layer = linear("cpu")
    with pytest.raises((TypeError, AttributeError), match="cannot be changed"):
        change(layer)
    assert torch.equal(layer.weight.dequantize(), VALUES)


@pytest.mark.parametrize("view", [lambda w: w.T, lambda w: w.detach(), lambda w: w[0]])
def test_asking_for_a_view_of_a_weight_names_the_remedy(view):
    with pytest.raises((TypeError, AttributeError), match=r"weight\.dequantize\(\)"):
        view(linear("cpu").weight)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_encoder_runs_with_every_linear_layer_quantized(device, dtype):
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    dense = nn.TransformerEncoder(layer, 2).eval()
    ours = copy.deepcopy(dense).to(device, dtype)
    for name, module in list(ours.named_modules()):
        if isinstance(module, nn.Linear):
            ours.set_submodule(name, Linear.from_linear(module))
    x, padding = torch.randn(2, 9, 64), torch.arange(9) >= torch.tensor([[9], [5]])
    actual = ours(x.to(device, dtype), src_key_padding_mask=padding.to(device)).cpu()
    # Two roundings to 8 bits in each of two layers.
    assert error(actual[~padding], dense(x, src_key_padding_mask=padding)[~padding]) < 2 * ROUNDING


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_linear_follows_autocast(device, dtype):
    layer, x = linear(device), torch.randn(3, COLS, device=device)
    with torch.autocast(device, dtype):
        eager = layer(x)
        compiled = torch.compile(layer, fullgraph=True, backend="eager")(x)
        assert eager.dtype == nn.functional.linear(x, VALUES.to(device)).dtype
    assert torch.equal(eager, layer(x.to(dtype)))
    assert torch.equal(compiled, eager)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_follows_autocast_with_inputs_of_mixed_types(device, dtype):
    q, k, v = torch.randn(3, 2, 4, 20, 32, device=device)
    inputs = q, k.half(), v.bfloat16(), torch.randn(20, 20, device=device)
    with torch.autocast(device, dtype):
        ours = scaled_dot_product_attention(*inputs)
        assert ours.dtype == nn.functional.scaled_dot_product_attention(*inputs).dtype
    exact = nn.functional.scaled_dot_product_attention(*(x.to(dtype).double() for x in inputs))
    assert error(ours, exact) < 2 * torch.finfo(dtype).eps


def test_a_row_that_the_least_float_masks_wholly_is_torchs(device):
    q, k, v = torch.randn(3, 2, 4, 20, 32)
    mask = torch.full((20, 20), torch.finfo(torch.float32).min).triu()
    expected = nn.functional.scaled_dot_product_attention(q, k, v, mask)
    ours = scaled_dot_product_attention(*(x.to(device) for x in (q, k, v, mask)))
    assert error(ours, expected) < 4 * 2**-11


@pytest.mark.parametrize("wrong", [ROWS, 9999, -1, 2**32 + 1])
def test_an_embedding_refuses_an_id_that_it_lacks(wrong):
    # On a GPU this is Torch's device-side assertion, after which the process cannot go on.
    embedding = Embedding(linear("cpu").weight, torch.float32)
    with pytest.raises(IndexError, match="out of range"):
        embedding(torch.tensor([[1, wrong]]))


def test_an_embedding_takes_the_ids_that_torchs_takes(device):
    embedding = Embedding(linear(device).weight, torch.float32).to(device)
    for ids in map(torch.tensor, [5, [0, ROWS - 1], [[[3], [4]]]]):
        assert torch.equal(embedding(ids.to(device)).cpu(), VALUES[ids])
    with pytest.raises(RuntimeError, match="Long, Int"):
        embedding(torch.tensor([1.5], device=device))


def test_a_state_dict_of_another_format_with_the_same_shapes_is_refused():
    other = Linear(qmill.Weight.quantize(VALUES, "Q4_0", "cpu"), torch.zeros(ROWS))
    with pytest.raises(RuntimeError, match="saved as Q4_0, and the module has Q4_K"):
        nn.Sequential(linear("cpu")).load_state_dict(nn.Sequential(other).state_dict())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_dense_layers_state_dict_loads_exactly(device, dtype, assign):
    dense, layer = nn.Linear(COLS, ROWS, device=device, dtype=dtype), linear(device)
    layer.load_state_dict(dense.state_dict(), assign=assign)
    assert torch.equal(layer.weight.dequantize(), dense.weight.float())
    x = torch.randn(3, COLS, device=device)
    assert error(layer(x), dense.double()(x.double())) < ROUNDING


@pytest.mark.gpu
def test_cuda_means_the_current_gpu():
    with torch.cuda.device(torch.cuda.device_count() - 1):
        assert linear("cuda").weight.device == torch.empty(0, device="cuda").device


def saved_modules():
    """Modules like those that version 0.1.0 saved in data/, with other values."""

    def weight(format, *shape):
        return qmill.Weight.quantize(torch.ones(shape), format, "cpu")

    def words(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    grouped = {"qzeros": words(2, 1), "scales": torch.ones(2, 8).half(), "group_size": 32}
    embedding = Embedding(weight("Q4_0", 8, 64), torch.bfloat16, 2.0)
    modules = {
        "gguf": Linear(weight("Q8_0", 8, 64), torch.zeros(8)),
        "gptq": Linear.from_gptq(words(8, 8), **grouped, bias=torch.zeros(8)),
        "awq": Linear.from_awq(words(64, 1), **grouped),
        "embedding": embedding,
        "head": Linear(embedding.weight),
        "experts": Experts(weight("Q4_0", 2, 64, 32), weight("Q4_0", 2, 32, 32)),
    }
    return nn.ModuleDict(modules)


def test_what_the_first_release_saved_opens_whole(device):
    state = torch.load(DATA / "state_dict-0.1.0.pt")
    loaded = saved_modules().to(device)
    loaded.load_state_dict(state)
    unpickled = torch.load(DATA / "modules-0.1.0.pickle", weights_only=False).to(device)
    assert unpickled.head.weight is unpickled.embedding.weight

    x, ids = torch.randn(3, 64), torch.tensor([[0, 1]] * 3, device=device)
    dense = torch.from_numpy(decode(state["gguf.weight"].numpy(), "Q8_0"))
    table = torch.from_numpy(decode(state["embedding.weight"].numpy(), "Q4_0"))
    for modules in (loaded, unpickled):
        found = {name: tensor.cpu() for name, tensor in modules.state_dict().items()}
        torch.testing.assert_close(found, dict(state), rtol=0, atol=0)
        assert error(modules.gguf(x.to(device)), x @ dense.T + state["gguf.bias"]) < ROUNDING
        assert torch.equal(modules.embedding(ids).cpu(), 2 * table[ids.cpu()].bfloat16())
        assert modules.gguf.weight.dtype == torch.float32
    x = x.to(device)
    for name in ("gptq", "awq", "head"):
        assert torch.equal(unpickled[name](x), loaded[name](x))
    assert torch.equal(*(m.experts(x[:, :32], ids, x[:, :2]) for m in (loaded, unpickled)))
