"""The four transposes against plain statements of their maps, with all ranks in one process."""

import itertools

import numpy as np
import pytest
import torch

import qmill
from support.attention import normal, plain_attention

TYPES = [torch.int8, torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.int32]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def any_bits(*shape, dtype, device):
    """Among these are NaNs with payloads, subnormals and negative zeros."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8)
    return codes.to(device).view(dtype)


def poison(*shape, dtype, device):
    """Every bit is set, which is NaN in each float type."""
    return any_bits(*shape, dtype=dtype, device=device).view(torch.uint8).fill_(255).view(dtype)


def bits(x):
    return x.view(torch.uint8).cpu().numpy()


def places(lengths, ranks):
    """For each real token: its rank, its place in that rank's slab, and its packed row."""
    first_row = first_place = 0
    for length in lengths:
        piece = -(-length // ranks)
        for rank, i in itertools.product(range(ranks), range(piece)):
            if rank * piece + i < length:
                yield rank, first_place + i, first_row + rank * piece + i
        first_row, first_place = first_row + length, first_place + piece


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks"), [(8, 4, 2), (8, 2, 4), (6, 1, 3), (2, 1, 1)]
)
def test_fused_heads_go_to_their_ranks_and_the_own_slab_to_the_other_buffer(
    device, dtype, heads, kv_heads, ranks
):
    kind = {"dtype": dtype, "device": device}
    sharers = max(1, ranks // kv_heads)
    shares = [heads // ranks, *[kv_heads * sharers // ranks] * 2]
    x = any_bits(9, heads + 2 * kv_heads, 37, **kind)
    for rank in range(ranks):
        sent, received = poison(2, ranks, 9, sum(shares), 37, **kind)
        parts = x.split([heads, kv_heads, kv_heads], 1)
        slabs, own_slabs = sent.split(shares, 2), received[rank].split(shares, 1)
        for part, out, own in zip(parts, slabs, own_slabs, strict=True):
            assert qmill.scatter_heads(part, out, own=own, rank=rank) is out
        for r in range(ranks):
            first = heads + r // sharers * shares[1]
            starts = [r * shares[0], first, first + kv_heads]
            chosen = np.concatenate([s + np.arange(n) for s, n in zip(starts, shares, strict=True)])
            written, other = (received, sent) if r == rank else (sent, received)
            np.testing.assert_array_equal(bits(written[r]), bits(x)[:, chosen])
            assert (bits(other[r]) == 255).all()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("rank", [None, 0, 1, 2])
def test_heads_are_gathered_with_the_own_slab_from_the_other_buffer(device, dtype, rank):
    kind = {"dtype": dtype, "device": device}
    received = any_bits(3, 5, 2, 24, **kind)
    expected = np.concatenate(bits(received), 1)
    options = {}
    if rank is not None:
        options = {"own": received[rank].clone(), "rank": rank}
        received.view(torch.uint8)[rank] = 255
    out = qmill.gather_heads(received, poison(5, 6, 24, **kind), **options)
    np.testing.assert_array_equal(bits(out), expected)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("lengths", "ranks"), [([5], 4), ([5, 0, 1, 8, 13], 4), ([7, 2], 1), ([0], 2), ([], 3)]
)
def test_sequences_are_joined_and_cut(device, dtype, lengths, ranks):
    kind = {"dtype": dtype, "device": device}
    tokens = sum(-(-length // ranks) for length in lengths)
    rows = torch.from_numpy(qmill.piece_rows(lengths, ranks)).to(device)
    whole = any_bits(sum(lengths), 3, 21, **kind)
    pieces = poison(ranks, tokens, 3, 21, **kind)
    zero_padded = np.zeros_like(bits(pieces))
    for rank, place, row in places(lengths, ranks):
        pieces[rank, place] = whole[row]
        zero_padded[rank, place] = bits(whole[row])

    joined = qmill.join_sequences(pieces, poison(*whole.shape, **kind), rows)
    np.testing.assert_array_equal(bits(joined), bits(whole))
    cut = qmill.cut_sequences(whole, poison(*pieces.shape, **kind), rows)
    np.testing.assert_array_equal(bits(cut), zero_padded)


def test_the_steps_around_attention_give_that_of_each_whole_sequence(device):
    lengths, ranks, kind = [5, 0, 70], 4, {"dtype": torch.float32, "device": device}
    rows = torch.from_numpy(qmill.piece_rows(lengths, ranks)).to(device)
    starts = torch.tensor([0, 5, 5, 75], dtype=torch.int32, device=device)
    whole = [normal(75, heads, 16, **kind) for heads in (8, 2, 2)]

    def to_ranks(x):
        held = x[rows.long()].masked_fill((rows < 0)[..., None, None], torch.nan)
        slabs = poison(ranks, *rows.shape, max(1, x.shape[1] // ranks), 16, **kind)
        for piece, sent in zip(held, slabs, strict=True):
            qmill.scatter_heads(piece, sent)
        return [
            qmill.join_sequences(received, poison(75, *received.shape[2:], **kind), rows)
            for received in slabs.transpose(0, 1)
        ]

    slabs = poison(ranks, *rows.shape, 2, 16, **kind)
    for sent, *qkv in zip(slabs, *map(to_ranks, whole), strict=True):
        attended = qmill.attention(*qkv, True, query_starts=starts, key_starts=starts)
        qmill.cut_sequences(attended, sent, rows)
    out = poison(*rows.shape, 8, 16, **kind)
    for received, piece in zip(slabs.transpose(0, 1), out, strict=True):
        qmill.gather_heads(received, piece)

    sequences = zip(*(x.double()[None].split(lengths, 1) for x in whole), strict=True)
    expected = torch.cat([plain_attention(*qkv, causal=True)[0] for qkv in sequences])
    padded = expected[rows.long()] * (rows >= 0)[..., None, None]
    torch.testing.assert_close(out.double(), padded, rtol=0, atol=1e-5)


def test_numpy_arrays_are_transposed():
    x = np.arange(24, dtype=np.float16).reshape(3, 4, 2)
    out = qmill.scatter_heads(x[::-1], np.empty((2, 3, 2, 2), np.float16))
    np.testing.assert_array_equal(out, np.split(x[::-1], 2, axis=1))


def test_wrong_arguments_are_named():
    x, slabs = normal(5, 2, 8), normal(2, 5, 1, 8)
    rows = torch.zeros(2, 5, dtype=torch.int32)
    for call, message in [
        (lambda: qmill.scatter_heads(x, slabs.float()), "out is float32, and x is float16"),
        (lambda: qmill.scatter_heads(x.double(), slabs.double()), "x is float64"),
        (lambda: qmill.scatter_heads(x, normal(3, 5, 1, 8)), "2 heads over 3 ranks"),
        (lambda: qmill.scatter_heads(x, x.view(2, 5, 1, 8)), "overlaps x"),
        (lambda: qmill.gather_heads(slabs, x, rank=True), "rank is True"),
        (lambda: qmill.gather_heads(slabs, x, rank=2**32), "does not fit"),
        (lambda: qmill.gather_heads(None, x), "x is a NoneType"),
        (lambda: qmill.join_sequences(slabs, x, rows), r"must be f16 \[any, 1, 8\]"),
        (lambda: qmill.cut_sequences(x[:, :1], slabs, rows.long()), "rows is int64"),
        (lambda: qmill.piece_rows([1.5], 2), "a length is 1.5"),
        (lambda: qmill.piece_rows([1], 0), "ranks is 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
