"""`qmill.gated_delta_rule` against transformers' Qwen3.5, and that model moved onto it."""

import copy

import pytest
import torch
from torch.nn.functional import conv1d, silu, softplus
from transformers import Cache, Qwen3_5ForCausalLM, Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import qmill
import qmill.transformers

BATCH, TOKENS, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM = 2, 90, 2, 6, 16, 24


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def random_inputs(dtype=torch.float32):
    """q, k, v, a and b, then a_log and dt_bias."""
    widths = [KEY_HEADS * KEY_DIM] * 2 + [HEADS * VALUE_DIM, HEADS, HEADS]
    tokens = [torch.randn(BATCH, TOKENS, width).to(dtype) for width in widths]
    return tokens, list(torch.randn(2, HEADS) - 1)


def random_state():
    return torch.randn(BATCH, HEADS, KEY_DIM, VALUE_DIM)


def in_transformers(tokens, parameters, state, key_of_head):
    q, k, v, a, b = (x.float() for x in tokens)
    q, k = (x.unflatten(-1, (KEY_HEADS, -1))[:, :, key_of_head] for x in (q, k))
    return qwen.torch_recurrent_gated_delta_rule(
        q,
        k,
        v.unflatten(-1, (HEADS, -1)),
        g=-parameters[0].exp() * softplus(a + parameters[1]),
        beta=b.sigmoid(),
        initial_state=state.clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )


def relative_error(result, expected):
    return float((result.cpu().float() - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("order", "key_of_head"), [("grouped", [0, 0, 0, 1, 1, 1]), ("tiled", [0, 1, 0, 1, 0, 1])]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])
def test_the_op_and_its_norm_match_transformers(device, order, key_of_head, dtype, tolerance):
    (tokens, parameters), state = random_inputs(dtype), random_state()
    out, last = in_transformers(tokens, parameters, state, key_of_head)
    norm = qwen.Qwen3_5RMSNormGated(VALUE_DIM, eps=0.01)
    norm.weight.normal_()
    z = torch.randn_like(tokens[2])
    expected = norm(out, z.view_as(out)).flatten(2)

    state = state.to(device)
    result = qmill.gated_delta_rule(
        *(x.to(device) for x in tokens + parameters),
        state,
        resume=True,
        z=z.to(device),
        norm_weight=norm.weight.to(device),
        norm_eps=0.01,
        head_order=order,
    )
    assert relative_error(result, expected) < tolerance
    assert relative_error(state, last) < tolerance


@pytest.mark.parametrize("count", [1, 4, TOKENS])
def test_the_op_with_its_convolution_matches_transformers(device, count):
    (tokens, parameters), state = random_inputs(), random_state()
    *parts, a, b = (x[:, :count] for x in tokens)
    qkv = torch.cat(parts, -1)
    weight, past = torch.randn(qkv.shape[-1], 4), torch.randn(BATCH, 3, qkv.shape[-1])
    inputs = torch.cat([past, qkv], 1)
    mixed = silu(conv1d(inputs.mT, weight[:, None], groups=len(weight))).mT
    mixed = mixed.split([part.shape[-1] for part in parts], -1)
    out, last = in_transformers([*mixed, a, b], parameters, state, [0, 0, 0, 1, 1, 1])

    past, state = past.to(device), state.to(device)
    gates = (x.to(device) for x in (a, b, *parameters))
    result = qmill.convolved_delta_rule(
        qkv.to(device), weight.to(device), past, *gates, state, True
    )
    assert relative_error(result, out.flatten(2)) < 1e-5
    assert relative_error(state, last) < 1e-5
    assert torch.equal(past.cpu(), inputs[:, -3:])


def test_accepted_drafts_are_passed_again_and_rejected_ones_leave_no_trace(device):
    (tokens, parameters), weight = random_inputs(), torch.randn(HEADS * VALUE_DIM, 4).to(device)
    tokens, parameters = ([x.to(device) for x in group] for group in (tokens, parameters))

    def new_states():
        return torch.empty(BATCH, 3, len(weight), device=device), random_state().to(device)

    def layer(q, k, v, a, b, states, **batch):
        v = qmill.causal_conv(v, weight, states[0], silu=True, **batch)
        return qmill.gated_delta_rule(q, k, v, a, b, *parameters, states[1], **batch)

    expected = layer(*tokens, new_states())
    # Of five drafts after 40 tokens, two are right.
    guessed = [torch.cat([x[:, :42], -x[:, 42:45]], 1) for x in tokens]
    states, drafts = new_states(), torch.full((BATCH,), 5, dtype=torch.int32, device=device)
    torch.testing.assert_close(layer(*guessed, states, drafts=drafts)[:, :42], expected[:, :42])
    rest = layer(*(x[:, 40:] for x in tokens), states, resume=True)
    torch.testing.assert_close(rest, expected[:, 40:])


def test_qwen_gives_the_same_logits_with_left_padding_without_a_cache_and_with_beams(device):
    config = Qwen3_5TextConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=HEADS,
        linear_key_head_dim=KEY_DIM,
        linear_value_head_dim=VALUE_DIM,
    )
    stock = Qwen3_5ForCausalLM(config).eval()
    for parameter in stock.parameters():
        parameter.normal_(std=0.3)
    moved = qmill.transformers.use_gated_delta_rule(copy.deepcopy(stock.to(device)))
    ids = torch.randint(50, (2, 30)).to(device)
    mask = (torch.arange(30) >= torch.tensor([[0], [7]])).long().to(device)

    def logits(model, ids, **options):
        options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return torch.stack(model.generate(ids, max_new_tokens=4, **options).logits).cpu()

    for prompt, options in [
        (ids, {"attention_mask": mask}),
        (ids, {"attention_mask": mask, "use_cache": False}),
        (ids[:, :2], {"num_beams": 2}),
    ]:
        expected = logits(stock, prompt, **options)
        assert relative_error(logits(moved, prompt, **options), expected) < 1e-4
    if hasattr(Cache, "get_recurrent_states_to_keep"):  # Else it cannot undo a draft itself.
        repeats = ids[:1, :5].repeat(1, 3)
        expected = logits(stock, repeats)
        assert relative_error(logits(moved, repeats, prompt_lookup_num_tokens=3), expected) < 1e-4
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no gradient"):
        moved(ids).logits.sum().backward()
    with pytest.raises(ValueError, match="no linear attention"):
        qmill.transformers.use_gated_delta_rule(torch.nn.ReLU())
