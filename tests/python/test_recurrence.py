"""`qmill.rg_lru` against transformers' RecurrentGemma, and `qmill.causal_conv` against Torch."""

import numpy as np
import pytest
import torch
from transformers import RecurrentGemmaConfig
from transformers.models.recurrent_gemma.modeling_recurrent_gemma import RecurrentGemmaRglru

import qmill

BATCH, TOKENS, HEADS, CHANNELS = 2, 150, 2, 48


def randn(*shape, device="cpu"):
    return torch.randn(shape).to(device)


def integers(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@torch.no_grad()
def test_rg_lru_matches_transformers(device):
    layer = RecurrentGemmaRglru(RecurrentGemmaConfig(lru_width=CHANNELS, num_attention_heads=HEADS))
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    layer.recurrent_param.uniform_(-6, 0)
    layer.to(device)
    x = randn(BATCH, TOKENS, CHANNELS, device=device)
    expected = layer(x, torch.arange(TOKENS, device=device)[None])

    weight = torch.cat([layer.input_gate_weight, layer.recurrent_gate_weight], -1)
    bias = torch.cat([layer.input_gate_bias, layer.recurrent_gate_bias], -1).flatten()
    gates = torch.einsum("bthi,hio->btho", x.unflatten(-1, (HEADS, -1)), weight).flatten(2)
    state = torch.full((BATCH, CHANNELS), torch.nan, device=device)
    pieces = [
        qmill.rg_lru(
            x[:, start:end],
            layer.recurrent_param,
            None,
            None,
            state,
            resume=start > 0,
            gates=gates[:, start:end],
            gates_bias=bias,
            gate_block=CHANNELS // HEADS,
        )
        for start, end in [(0, 70), (70, 71), (71, TOKENS)]
    ]
    # Its 1 - a^2 is a difference of numbers near 1, good to about 1e-5 here.
    torch.testing.assert_close(torch.cat(pieces, 1), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(state, layer.recurrent_states, rtol=1e-4, atol=1e-4)


def test_every_optional_input_of_rg_lru_reaches_its_place(device):
    x, gate_x, gate_a, y = randn(4, BATCH, TOKENS, CHANNELS, device=device)
    decay, y_bias, x_bias, a_bias = randn(4, CHANNELS, device=device)
    state = randn(BATCH, CHANNELS, device=device)
    plain = qmill.rg_lru(x, decay, gate_x + x_bias, gate_a + a_bias, state)
    torch.testing.assert_close(
        qmill.rg_lru(x, decay, gate_x, gate_a, state, y, y_bias, x_bias, a_bias),
        plain * torch.nn.functional.gelu(y + y_bias, approximate="tanh"),
    )


def test_causal_conv_matches_torch_packed_and_padded(device):
    x, weight = randn(BATCH, TOKENS, CHANNELS, device=device), randn(CHANNELS, 4, device=device)
    bias, before = randn(CHANNELS, device=device), randn(3, 3, CHANNELS, device=device)
    history = torch.cat([torch.stack([before[2], 0 * before[0]]), x], 1).double()
    expected = torch.conv1d(history.mT, weight.double()[:, None], bias.double(), groups=CHANNELS)
    expected = expected.mT.float()
    expected[0, 9:] = 0
    batch = {"slots": integers([2, 0], device), "resume": integers([1, 0], device)}

    state = before.clone()
    lengths = integers([9, TOKENS], device)
    channels_first = x.mT.contiguous().mT
    out = qmill.causal_conv(channels_first, weight, state, bias, lengths=lengths, **batch)
    torch.testing.assert_close(out, expected)
    assert torch.equal(state, torch.stack([x[1, -3:], before[1], x[0, 6:9]]))

    ends = integers([9, 9 + TOKENS], device)
    packed = qmill.causal_conv(
        torch.cat([x[0, :9], x[1]]), weight, before, bias, ends=ends, **batch
    )
    assert torch.equal(packed, torch.cat([out[0, :9], out[1]]))
    assert torch.equal(before, state)


def test_numpy_gives_numpy_and_updates_its_state():
    x, state = np.ones((1, 1, 2), np.float16), np.zeros((1, 2), np.float32)
    out = qmill.rg_lru(x, x[0, 0], 0 * x, 0 * x, state)
    assert (out.dtype, out.tolist(), state.tolist()) == (np.float16, [[[0.5, 0.5]]], [[0.5, 0.5]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": np.broadcast_to(np.zeros((1, 4), np.float32), (1, 4))}, "state is read-only"),
        ({"state": np.zeros((1, 8), np.float32)[:, ::2]}, "last axis of state"),
        ({"state": None}, "state is a NoneType"),
        ({"decay_param": None}, "decay_param"),
        ({"x": np.zeros((3, 4), np.float32)}, r"x is f32\[3, 4\]"),
        ({"lengths": np.array([1])}, "lengths is int64"),
        ({"resume": 1.5}, "resume is a float"),
        ({"gate_block": -1}, "gate_block"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    x = np.zeros((1, 3, 4), np.float32)
    good = {"x": x, "decay_param": x[0, 0], "gate_x": x, "gate_a": x, "state": x[0, :1].copy()}
    with pytest.raises(ValueError, match=message):
        qmill.rg_lru(**good | change)
