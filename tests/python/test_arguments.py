"""Each argument of each op in turn takes values that a user might pass by mistake."""

import copy
import inspect

import numpy as np
import pytest
import torch

import qmill


def calls(kind):
    """For each op, a call that is right. `kind` turns an array into a framework's tensor."""
    rng = np.random.default_rng(0)

    def x(*shape):
        return kind(rng.standard_normal(shape, np.float32))

    def ids(*values):
        return kind(np.array(values, np.int32))

    w, gate_up, down = (
        qmill.Weight.quantize(x(*shape, 32), "Q8_0", "cpu") for shape in [[64], [2, 64], [2, 32]]
    )
    cache, rope = qmill.KvCache(1, 1, 8, device="cpu"), qmill.Rope(8, device="cpu")
    cache.write(ids(*range(64)), x(64, 1, 8), x(64, 1, 8))
    rules = {"scale": 1.0, "window": 2, "sink_tokens": 1, "bias": x(3), "sink_logits": x(2)}
    pages = ids([0]), ids(3)
    return [
        (qmill.matmul, [x(3, 32), w], {"bias": x(64), "norm_weight": x(32), "norm_eps": 0.1}),
        (qmill.matmul, [x(3, 32), w], {"out": x(3, 64)}),
        (qmill.quantize_activations, [x(3, 32)], {"norm_weight": x(32), "norm_eps": 0.1}),
        (qmill.rms_norm, [x(3, 32), x(32)], {"eps": 0.1, "out": x(3, 32)}),
        (qmill.gather_rows, [w, ids(1, 2)], {"out_dtype": "float16"}),
        (qmill.route, [x(3, 4), 2], {"score": "sigmoid", "bias": x(4), "scales": x(4)}),
        (qmill.expert_matmul, [x(1, 1, 32), down, ids([0, 1])], {"path": "auto"}),
        (qmill.batched_matmul, [x(1, 2, 3, 32), down], {"inner_weights": 2}),
        (
            qmill.expert_feed_forward,
            [x(1, 32), gate_up, down, x(1, 2), ids([0, 1])],
            {
                "gate_up_bias": x(2, 64),
                "down_bias": x(2, 32),
                "swiglu_alpha": 2.0,
                "swiglu_limit": 1.0,
            },
        ),
        (qmill.attention, [x(1, 3, 2, 8) for _ in "qkv"], rules),
        (qmill.softmax, [x(1, 2, 3, 3)], {"out": x(1, 2, 3, 3), "key_lengths": ids(3)}),
        (qmill.convert, [x(2, 4), x(2, 4)], {"scale": x(1), "gain": x(4)}),
        (qmill.t5_buckets, [32, 128], {}),
        (qmill.rg_lru, [x(1, 3, 8), x(8), x(1, 3, 8), x(1, 3, 8), x(1, 8)], {"gate_block": 0}),
        (qmill.causal_conv, [x(1, 3, 8), x(8, 3), x(1, 2, 8)], {"bias": x(8)}),
        (
            qmill.gated_delta_rule,
            [x(1, 3, 4), x(1, 3, 4), x(1, 3, 8), x(1, 3, 2), x(1, 3, 2), x(2), x(2), x(1, 2, 4, 4)],
            {"norm_eps": 0.1, "head_order": "tiled", "drafts": ids(1)},
        ),
        (qmill.KvCache, [1, 1, 16], {"kv_type": "int8", "fixed_scales": (1, 1), "device": "cpu"}),
        (qmill.Rope, [8], {"base": 9.0, "scaling": {}, "sections": (1, 1, 2), "device": "cpu"}),
        (rope, [x(2, 1, 8), ids(0, 1)], {}),
        (cache.write, [ids(0, 1), x(2, 1, 8), x(2, 1, 8)], {}),
        (cache.read, [ids(0, 1)], {"dtype": "float32"}),
        (cache.move, [ids(0, 1), ids(2, 3)], {"rope": rope, "shifts": ids(1, 1)}),
        (cache.attention, [x(1, 1, 2, 8), *pages], {}),
        (cache.self_attention, [x(1, 32), *pages], {"rope": rope, "norm_eps": 0.1}),
        (
            qmill.prepare_qkv,
            [x(1, 4, 8), x(1, 2, 8), 1, ids(3)],
            {"bias": x(4, 8), "rope": rope, "frequencies": x(1, 4), "out_scale": x(1)}
            | {"cache": cache, "page_table": pages[0]},
        ),
        (qmill.scatter_heads, [x(3, 2, 8), x(2, 3, 1, 8)], {"own": x(3, 1, 8), "rank": 1}),
        (qmill.join_sequences, [x(2, 1, 1, 8), x(2, 1, 8), ids([0], [1])], {}),
        (qmill.piece_rows, [[3], 2], {}),
        (qmill.find_shared_prefixes, list(pages), {}),
    ]


def each_argument(kind):
    """Its name and value, whether it is required, and the call as a function of it."""
    for op, required, options in calls(kind):
        given = dict(zip(inspect.signature(op).parameters, required, strict=False)) | options
        for name, value in given.items():

            def call(new, op=op, given=given, name=name):
                return op(**given | {name: new})

            yield f"{name} of {op}", value, name not in options, call


def assert_same_results(call, first, second):
    expected = copy.deepcopy(call(first))  # It may be an `out` that the next call writes too.
    torch.testing.assert_close(call(second), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_value_of_the_wrong_type_is_a_value_error(kind):
    for name, value, required, call in each_argument(kind):
        call(value)
        wrong = [object(), True, "1", *[None] * required]
        if isinstance(value, int):
            wrong += [float(value), value + 2**32, 2**70]
        if hasattr(value, "dtype"):
            wrong += [value.tolist(), kind(np.asarray(value, np.float64))]
        for new in wrong:
            try:
                call(new)
            except ValueError:
                continue
            pytest.fail(f"{name} took {new!r}")


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_an_input_with_gaps_is_taken_and_an_output_with_gaps_refused(kind):
    for name, value, _, call in each_argument(kind):
        if not hasattr(value, "dtype") or value.shape[-1] == 1:
            continue
        spaced = kind(np.repeat(np.asarray(value), 2, -1))[..., ::2]
        if name.split()[0] in ("out", "own", "state"):
            with pytest.raises(ValueError, match="must be contiguous"):
                call(spaced)
        else:
            assert_same_results(call, spaced, value)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_slice_of_columns_at_an_odd_offset_equals_its_copy(kind):
    for name, value, _, call in each_argument(kind):
        if hasattr(value, "dtype") and name.split()[0] not in ("out", "own", "state"):
            edges = [(0, 0)] * (value.ndim - 1) + [(1, 2)]
            fill = np.nan if np.asarray(value).dtype.kind == "f" else -7
            wide = kind(np.pad(np.asarray(value), edges, constant_values=fill))
            assert_same_results(call, wide[..., 1:-2], value)


def test_a_read_only_array_is_read_and_never_written():
    for name, value, _, call in each_argument(np.asarray):
        if not isinstance(value, np.ndarray):
            continue
        frozen = np.broadcast_to(value, value.shape)
        if name.split()[0] in ("out", "own", "state"):
            with pytest.raises(ValueError, match="read-only"):
                call(frozen)
        else:
            call(frozen)


def test_an_output_may_be_its_input_or_lie_beside_it_but_not_overlap_it():
    whole = torch.randn(2, 4, 3, 8)
    for op in (qmill.convert, lambda x, out: qmill.softmax(x, out=out)):
        for axis in range(4):
            x, out = whole.narrow(axis, 0, 1), whole.narrow(axis, 1, 1)
            expected = op(x.clone(), x.clone())
            assert torch.equal(op(x, out), expected)
            assert torch.equal(op(x, x), expected)
        for x, out in [(whole[:, :3], whole[:, 1:]), (whole[:, :3], whole[:, :3].transpose(1, 2))]:
            with pytest.raises(ValueError, match="overlaps x"):
                op(x, out)


def test_views_that_interleave_without_touching_are_apart():
    cache = torch.randn(3, 2, 4, 16, 8)
    keys, values = cache[:, 0, :, :4], cache[:, 1, :, :4]
    assert torch.equal(qmill.convert(keys, values), keys)


def test_an_integer_may_be_a_tensor():
    assert np.array_equal(qmill.piece_rows(torch.tensor([5, 3]), 2), qmill.piece_rows([5, 3], 2))


def test_a_rope_refuses_a_wrong_count_of_factors():
    for count in (0, 3, 5):
        with pytest.raises(ValueError, match=f"{count} factors for 4 pairs"):
            qmill.Rope(8, pair_factors=[1] * count, device="cpu")


def test_a_cache_refuses_its_settings_when_it_is_made():
    for settings, message in [
        ({"fixed_scales": (1, 1)}, "needs a quantized type"),
        ({"kv_type": "fp8", "fixed_scales": (1, -1)}, "must be positive"),
        ({"kv_type": "fp8", "fixed_scales": (0, 0)}, "must be positive"),
        ({"value_type": "int8"}, "KvCache: "),
    ]:
        with pytest.raises(ValueError, match=message):
            qmill.KvCache(1, 1, 16, device="cpu", **settings)
