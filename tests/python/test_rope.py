"""`qmill.Rope` against transformers and float64."""

import functools
import math

import pytest
import torch

import qmill
from support.attention import frequencies, rotated

CONTEXT = "original_max_position_embeddings"
LISTS = {"short_factor": [1 + m / 40 for m in range(32)], "long_factor": list(range(1, 33))}


def heads(tokens, dim, device):
    return torch.randn(tokens, 3, dim, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize(
    ("scaling", "length"),
    [
        ({"rope_type": "linear", "factor": 4.0}, 0),
        ({"rope_type": "dynamic", "factor": 2.0}, 4000),
        ({"rope_type": "dynamic", "factor": 2.0}, 20000),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                CONTEXT: 2048,
            },
            0,
        ),
        ({"rope_type": "yarn", "factor": 4.0, CONTEXT: 2048}, 0),
        (
            {
                "rope_type": "yarn",
                "factor": 4.0,
                CONTEXT: 2048,
                "truncate": False,
                "mscale": 0.7,
                "mscale_all_dim": 1.0,
            },
            0,
        ),
        ({"rope_type": "yarn", "factor": 4.0, CONTEXT: 2048, "attention_factor": 0.9}, 0),
        ({"rope_type": "longrope", "factor": 4.0, CONTEXT: 2048, **LISTS}, 2048),
        ({"rope_type": "longrope", "factor": 4.0, CONTEXT: 2048, **LISTS}, 2049),
    ],
)
def test_scalings_match_transformers(device, scaling, length):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LlamaConfig(
        head_dim=64, max_position_embeddings=8192, rope_scaling={**scaling, "rope_theta": 10000.0}
    )
    theirs, amplitude = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, "cpu", seq_len=length)
    if scaling["rope_type"] == "dynamic":
        scaling = {**scaling, CONTEXT: 8192}
    positions = torch.tensor([0, 1, 77, 3000], dtype=torch.int32)
    x = heads(4, 64, device)
    ours = qmill.Rope(64, scaling=scaling, length=length, device=device)(x, positions.to(device))
    # Their frequencies are float32, so their angles at position 3000 are off by up to 4e-4.
    assert torch.allclose(
        ours.cpu().double(), rotated(x, positions[:, None] * theirs.double(), amplitude), atol=2e-3
    )


def test_attn_factor_multiplies_the_amplitude():
    scaling = {"rope_type": "yarn", "factor": 4.0, CONTEXT: 2048, "attn_factor": 0.5}
    x = heads(1, 64, "cpu")
    ours = qmill.Rope(64, scaling=scaling, device="cpu")(x, torch.zeros(1, dtype=torch.int32))
    assert torch.allclose(ours, x * 0.5 * (1 + 0.1 * math.log(4)))


def by_definition(kind):
    """Frequencies and amplitude for a factor of 4, a context of 2048 and a length of 5000."""
    plain, pair = frequencies(64), torch.arange(32, dtype=torch.float64)
    kept = ((2048 * plain / math.tau - 1) / 3).clamp(0, 1)
    fast, slow = (32 * math.log(2048 / (math.tau * turns), 10000) for turns in (32, 1))
    divided = ((pair - math.floor(fast)) / (math.ceil(slow) - math.floor(fast))).clamp(0, 1)
    return {
        "linear": (plain / 4, 1),
        "dynamic": ((10000 * (4 * 5000 / 2048 - 3) ** (64 / 62)) ** (-pair / 32), 1),
        "llama3": (plain * (kept + (1 - kept) / 4), 1),
        "yarn": (plain * (1 - divided + divided / 4), 1 + 0.1 * math.log(4)),
        "longrope": (plain / (pair + 1), (1 + math.log(4, 2048)) ** 0.5),
    }[kind]


@pytest.mark.parametrize("kind", ["linear", "dynamic", "llama3", "yarn", "longrope"])
def test_scalings_match_float64_at_far_positions(device, kind):
    settings = {"linear": {}, "longrope": {CONTEXT: 2048, **LISTS}}.get(kind, {CONTEXT: 2048})
    scaling = {"rope_type": kind, "factor": 4, **settings}
    positions, x = torch.tensor([1, 4999, 1_000_000], dtype=torch.int32), heads(3, 64, device)
    ours = qmill.Rope(64, scaling=scaling, length=5000, device=device)(x, positions.to(device))
    radians, amplitude = by_definition(kind)
    expected = rotated(x, positions[:, None] * radians, amplitude)
    assert torch.allclose(ours.cpu().double(), expected, atol=1e-5)


@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
def test_part_of_a_head_is_turned_accurately_at_any_position(device, pairing):
    positions = torch.tensor([257, 131071, 1_000_000, 2**31 - 1, -5], dtype=torch.int32)
    x = heads(5, 100, device)
    ours = qmill.Rope(40, pairing=pairing, device=device)(x, positions.to(device))
    expected = rotated(x, positions[:, None] * frequencies(40), adjacent=pairing == "adjacent")
    assert torch.allclose(ours.cpu().double(), expected, atol=1e-5)


@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
def test_the_hadamard_transform_is_sylvesters_matrix(device, pairing):
    positions, x = torch.tensor([3, 900], dtype=torch.int32), heads(2, 64, device)
    ours = qmill.Rope(64, pairing=pairing, hadamard=True, device=device)(x, positions.to(device))
    matrix = functools.reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]])] * 6).double() / 8
    turned = rotated(x, positions[:, None] * frequencies(64), adjacent=pairing == "adjacent")
    assert torch.allclose(ours.cpu().double(), turned @ matrix, atol=1e-5)


def test_pair_factors_divide_the_frequencies(device):
    positions, factors = torch.tensor([3, 900], dtype=torch.int32), [1, 0.5, 3, 8]
    x = heads(2, 8, device)
    ours = qmill.Rope(8, pair_factors=factors, device=device)(x, positions.to(device))
    angles = positions[:, None] * frequencies(8) / torch.tensor(factors)
    assert torch.allclose(ours.cpu().double(), rotated(x, angles), atol=1e-5)


def test_each_section_turns_with_its_own_position(device):
    positions = torch.tensor([[3, 50, 700], [9, 0, 1]], dtype=torch.int32)
    x = heads(2, 32, device)
    ours = qmill.Rope(32, sections=(4, 5, 7), device=device)(x, positions.to(device))
    angles = positions.repeat_interleave(torch.tensor([4, 5, 7]), 1) * frequencies(32)
    assert torch.allclose(ours.cpu().double(), rotated(x, angles), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"width": 7}, "must be even"),
        ({"base": 0}, "the base is 0"),
        ({"pairing": "neox"}, "unknown pairing"),
        ({"sections": (1, 1, 1)}, "three counts of 4 pairs"),
        ({"scaling": {"type": "su"}}, "unknown rope_type 'su'"),
        ({"scaling": {"type": "yarn", "factor": 2}}, f"needs {CONTEXT}"),
        ({"scaling": {"type": "linear", "factor": 2, "beta": 1}}, "no setting 'beta'"),
    ],
)
def test_wrong_settings_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        qmill.Rope(**{"width": 8, "device": "cpu", **arguments})
