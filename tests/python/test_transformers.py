"""`qmill.transformers` against transformers' own paths."""

import pickle

import gguf
import numpy as np
import pytest
import torch
import transformers

import qmill.transformers
from qmill.torch import Linear
from support.blocks import row_error
from support.checkpoints import load_reference
from support.families import family_model, random_ids
from support.gguf_files import convert_to_gguf, finish, llama_writer, save_gguf

IDS = torch.randint(320, (2, 40), generator=torch.Generator().manual_seed(0))
SMALL = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,
}
# As for the engine: some 16 independent roundings to 16 bits, four times over.
TOLERANCE = 4 * 16**0.5 * 2.0**-11


def random_model(model_type, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    return model.eval().requires_grad_(False)


def write_gguf(model, path, architecture, extra=lambda writer: None):
    """With the `gguf` package's names for the tensors."""
    config = model.config
    writer = llama_writer(path, config, config.rope_parameters["rope_theta"], architecture)
    extra(writer)
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        parts = {name: tensor.numpy()}
        if name.endswith("gate_up_proj"):
            halves = zip(("gate", "up"), tensor.chunk(2, 1), strict=True)
            parts = {name.replace("gate_up", half) + ".weight": t.numpy() for half, t in halves}
            writer.add_expert_count(len(tensor))
            writer.add_expert_used_count(config.num_experts_per_tok)
        elif name.endswith("experts.down_proj"):
            parts = {f"{name}.weight": tensor.numpy()}
        elif architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = np.arange(len(tensor)).reshape(-1, 2, config.head_dim // 2)
            parts = {name: tensor.numpy()[halves.transpose(0, 2, 1).ravel()]}
        for part, values in parts.items():
            stored = names.get_name(part, try_suffixes=(".weight", ".bias"))
            writer.add_tensor(stored, np.ascontiguousarray(values))
    finish(writer)
    return path


def yarn(writer):
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(4)
    writer.add_rope_scaling_orig_ctx_len(32)


def llama3_factors(writer):
    config = transformers.LlamaConfig(**SMALL, rope_parameters=dict(LLAMA3))
    scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    writer.add_tensor("rope_freqs.weight", (1e4 ** -(torch.arange(16) / 16) / scaled).numpy())


YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Every expert is used, so rounding cannot change which ones are.
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    ("model_type", "architecture", "settings", "extra"),
    [
        ("llama", "llama", {"attention_bias": True}, None),
        (
            "llama",
            "llama",
            {"rope_parameters": LLAMA3, "tie_word_embeddings": True},
            llama3_factors,
        ),
        ("mixtral", "llama", {"num_local_experts": 2}, None),
        ("qwen2", "qwen2", {"rope_parameters": YARN, "max_position_embeddings": 128}, yarn),
        ("qwen3", "qwen3", {"head_dim": 64}, None),
        (
            "qwen3_moe",
            "qwen3moe",
            EXPERTS | {"norm_topk_prob": True},
            lambda writer: writer.add_expert_feed_forward_length(64),
        ),
    ],
)
def test_a_gguf_gives_its_sources_logits(
    device, tmp_path, model_type, architecture, settings, extra
):
    source = random_model(model_type, **settings)
    path = write_gguf(source, tmp_path / "m.gguf", architecture, extra or (lambda writer: None))
    model = qmill.transformers.from_gguf(path, device, torch.float32)
    assert type(model) is type(source)
    assert row_error(model(IDS.to(device)).logits.cpu(), source(IDS).logits) < TOLERANCE


def test_a_model_with_experts_compiles_into_one_graph(tmp_path):
    path = write_gguf(random_model("mixtral", num_local_experts=2), tmp_path / "m.gguf", "llama")
    model = qmill.transformers.from_gguf(path, "cpu", attn_implementation="qmill")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert row_error(compiled(IDS, use_cache=False).logits, model(IDS).logits) < TOLERANCE


@pytest.mark.parametrize(
    "family",
    [
        *("gemma2", "gemma3_text", "gpt_oss", "ministral3"),
        *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    ],
)
def test_a_familys_gguf_gives_its_sources_logits_also_from_a_cache(device, tmp_path, family):
    source = family_model(family).requires_grad_(False)
    model = qmill.transformers.from_gguf(
        save_gguf(source, tmp_path / "m.gguf"), device, torch.float32
    )
    assert type(model) is type(source)
    ids = torch.tensor([random_ids(source, seed, 40) for seed in range(2)])
    expected, ids = source(ids).logits, ids.to(device)
    prompt, cache = model(ids[:, :-1], use_cache=True).to_tuple()
    step = model(ids[:, -1:], None, None, cache).logits  # Its name depends on the version.
    assert row_error(torch.cat([prompt, step], 1).cpu(), expected) < TOLERANCE


def test_the_experts_biases_outlast_a_narrower_type_and_a_pickle(tmp_path):
    path = save_gguf(family_model("gpt_oss"), tmp_path / "m.gguf")
    narrow, wide = (
        qmill.transformers.from_gguf(path, "cpu", dtype).model.layers[0].mlp.experts
        for dtype in (torch.bfloat16, torch.float32)
    )
    inputs = torch.randn(3, 256), torch.tensor([[0, 3]] * 3), torch.rand(3, 2)
    assert torch.equal(pickle.loads(pickle.dumps(narrow))(*inputs), wide(*inputs))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda writer: writer.add_sliding_window(8), "the setting llama.attention.sliding_window"),
        (lambda writer: writer.add_tensor("novel", np.ones(4, np.float32)), "tensor novel"),
        (lambda writer: writer.add_uint32("prism.hadamard.version", 1), "hadamard.version"),
        (lambda writer: writer.add_expert_count(4), "lacks the setting llama.expert_used_count"),
        (lambda writer: writer.add_causal_attention(False), "causal is false"),
    ],
)
def test_what_a_gguf_holds_is_never_ignored(tmp_path, extra, message):
    path = write_gguf(random_model("llama"), tmp_path / "m.gguf", "llama", extra)
    with pytest.raises((OSError, ValueError), match=message):
        qmill.transformers.from_gguf(path, "cpu")


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("attention.head_count", 0, "uint32"),
        ("attention.layer_norm_rms_epsilon", -1.0, "float32"),
        ("block_count", 10**9, "uint32"),
        ("embedding_length", 128.5, "float32"),
        ("rope.freq_base", "1", "string"),
        ("rope.scaling.factor", -2.0, "float32"),
    ],
)
def test_an_impossible_setting_is_named(tmp_path, name, value, kind):
    def extra(writer):
        getattr(writer, f"add_{kind}")(f"llama.{name}", value)

    path = write_gguf(random_model("llama"), tmp_path / "m.gguf", "llama", extra)
    with pytest.raises(OSError, match=f"llama.{name} (is|must be) "):
        qmill.transformers.from_gguf(path, "cpu")


def test_generation_stops_at_an_end_of_turn_that_only_its_text_tells(tmp_path):
    def vocabulary(writer):
        writer.add_token_list(["<end_of_turn>" if i == 106 else f"t{i}" for i in range(320)])
        writer.add_eos_token_id(1)

    path = write_gguf(random_model("llama"), tmp_path / "m.gguf", "llama", vocabulary)
    assert qmill.transformers.from_gguf(path, "cpu").generation_config.eos_token_id == [1, 106]


def test_a_real_model_stays_quantized_and_answers(device, smollm, tmp_path):
    path = convert_to_gguf(smollm, tmp_path / "m.gguf", "Q8_0", pre="smollm")
    model = qmill.transformers.from_gguf(path, device)
    assert isinstance(model.lm_head, Linear)
    assert model.get_memory_footprint() < 1.06 * path.stat().st_size

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    answer = load_reference(smollm).generate(**inputs, max_new_tokens=7, do_sample=False)
    ours = model.generate(**inputs.to(device), max_new_tokens=7, do_sample=False)
    assert tokenizer.decode(ours[0]) == tokenizer.decode(answer[0])
    assert "Paris" in tokenizer.decode(ours[0])


def test_recurrent_gemma_gives_the_same_logits_with_left_padding_and_in_steps(device):
    stock = random_model("recurrent_gemma", num_hidden_layers=3, lru_width=128).to(device)
    mask = (torch.arange(40) >= torch.tensor([[0], [7]])).long()

    def logits(model):
        inputs = {"input_ids": IDS.to(device), "attention_mask": mask.to(device)}
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return torch.stack(model.generate(**inputs, max_new_tokens=4, **options).logits).cpu()

    expected = logits(stock)
    assert row_error(logits(qmill.transformers.use_rg_lru(stock)), expected) < 1e-4
    with pytest.raises(ValueError, match="no RG-LRU"):
        qmill.transformers.use_rg_lru(torch.nn.ReLU())


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 9}),
        ("gemma2", {"sliding_window": 9, "attn_logit_softcapping": 0.5}),
        ("gpt_oss", {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
)
@pytest.mark.parametrize("padding", [0, 7])
def test_attention_gives_the_eager_logits_in_prefill_and_steps(
    device, model_type, settings, padding
):
    model = random_model(model_type, **settings).to(device)
    ids, mask = IDS.to(device), (torch.arange(40) >= torch.tensor([[0], [padding]])).to(device)
    expected = model(ids, mask).logits[mask]

    model.set_attn_implementation("qmill")
    cache = transformers.DynamicCache(config=model.config)
    pieces = [
        model(ids[:, start:end], mask[:, :end], past_key_values=cache).logits
        for start, end in [(0, 30), (30, 31), (31, 40)]
    ]
    assert row_error(torch.cat(pieces, 1)[mask].cpu(), expected.cpu()) < TOLERANCE


def test_attention_serves_an_encoder_with_padding_and_runs_with_gradients_enabled(device):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SMALL)
    model = (
        transformers.AutoModel.from_config(config, attn_implementation="qmill").to(device).eval()
    )
    inputs = IDS.to(device), (torch.arange(40) < torch.tensor([[40], [11]])).to(device)
    ours = model(*inputs).last_hidden_state
    with pytest.raises(RuntimeError, match="qmill's attention has no gradient"):
        ours.sum().backward()
    model.set_attn_implementation("eager")
    expected = model(*inputs).last_hidden_state
    assert row_error(ours.detach().cpu(), expected.detach().cpu()) < TOLERANCE
