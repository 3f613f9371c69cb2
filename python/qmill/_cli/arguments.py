"""The commands and their flags, which are spelled as in llama.cpp."""

import dataclasses
import json
import re
import warnings
from pathlib import Path
from typing import Any

from qmill._cli.flags import Command, Flag, Repeat, UsageError, integer, integers, number, one_of
from qmill._engine import ACTIVATION_TYPES, DEFAULT_KEEP, KV_TYPES, SPEC_TYPES

PENALTY_WINDOW = 64
"""The tokens that llama.cpp's penalties count, unless a flag says otherwise."""

_ALL_LAYERS = 2**31 - 1


def _device(text: str) -> str:
    """Also reads llama.cpp's names for devices."""
    if "/" in text:
        raise ValueError("separate the devices with commas")
    return "cpu" if text == "none" else re.sub(r"\bCUDA([0-9]+)\b", r"cuda:\1", text)


def _shares(text: str) -> tuple[float, ...]:
    return tuple(number(share) for share in re.split("[,/]", text))


def _split_mode(text: str) -> str:
    if text not in {"none", "layer"}:
        raise ValueError("qmill splits a model by layers alone: use layer or none")
    return text


def _gpu_layers(text: str) -> int | None:
    if text in {"all", "-2"}:
        return _ALL_LAYERS
    return None if text == "auto" else integer(-1, default_below=0)(text)


def _cache_type(text: str) -> str:
    if text not in {"q8_0", *KV_TYPES}:
        raise ValueError("qmill's cache is f16, bf16, q8_0 (as int8), fp8, or nvfp4 for 4 bits")
    return "int8" if text == "q8_0" else text


def _top_k(text: str) -> int:
    return integer(-1, default_below=0)(text) or 0


def _logit_bias(text: str) -> list[tuple[int, float]]:
    if not (match := re.fullmatch(r"([0-9]{1,9})([-+].+)", text)):
        raise ValueError("must be a token's id and a signed number, such as 15043+1")
    return [(int(match[1]), number(match[2]))]


def _port(text: str) -> int:
    if (port := int(integer(0)(text))) > 65535:
        raise ValueError("must be at most 65535")
    return port


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("must be a JSON object")
    return value


# fmt: off
MODEL = (
    Flag("-m --model -hf -hfr --hf-repo", "model",
         "a GGUF file, a Hugging Face folder, or a hub name (org/repo, org/repo:Q4_K_M)",
         "MODEL", repeat=Repeat.REFUSE),
    Flag("-hff --hf-file", "hub_file", "a GGUF file of that repository", "FILE",
         repeat=Repeat.REFUSE),
    Flag("-hft --hf-token", "hub_token", "the hub's access token", "TOKEN", repeat=Repeat.REFUSE),
    Flag("--offline", "offline", "use the cache, and never the hub"),
)

_DEVICE = Flag("-dev --device", "load.device", "auto, cpu, cuda, cuda:N or a list of those",
               "DEVICE", _device)

LOADING = (
    _DEVICE,
    Flag("-ngl --gpu-layers --n-gpu-layers", "load.gpu_layers",
         "the layers on the GPU: a number, all, or auto for what fits", "N", _gpu_layers),
    Flag("-ncmoe --n-cpu-moe", "load.cpu_expert_layers",
         "keep the experts of the first N layers on the CPU", "N", integer(0)),
    Flag("-cmoe --cpu-moe", "cpu_experts", "keep all experts there"),
    Flag("-ts --tensor-split", "load.tensor_split",
         "spread the layers over the GPUs in these proportions", "A,B", _shares),
    Flag("-sm --split-mode", "split_mode", "layer, or none for one GPU", "MODE", _split_mode,
         default="layer"),
    Flag("-mg --main-gpu", "main_gpu", "the GPU to use", "N", integer(0), default=0),
    Flag("--quant", "load.quant", "quantize an unquantized model: Q8_0, Q4_0, ...", "TYPE"),
    Flag("--lora", "load.lora", "a LoRA adapter, from PEFT or GGUF", "PATH", repeat=Repeat.REFUSE),
    Flag("--kv-type", "load.kv_type", f"how the cache is stored: {', '.join(KV_TYPES)}", "TYPE",
         one_of(*KV_TYPES)),
    Flag("-ctk --cache-type-k", "key_type", "the same; q8_0 is int8", "TYPE", _cache_type),
    Flag("-ctv --cache-type-v", "value_type", "the same", "TYPE", _cache_type),
    Flag("--activations", "load.activations", "how far prompts are rounded: f16, native or int8",
         "TYPE", one_of("auto", *ACTIVATION_TYPES)),
    Flag("-t --threads", "load.threads", "CPU threads; 0 takes all cores", "N",
         integer(-1, default_below=1)),
    Flag("--chunk -ub --ubatch-size", "load.chunk", "the most prompt tokens in one step", "N",
         integer(1)),
)

CONTEXT = (
    Flag("-c --ctx-size", "load.context", "the most tokens in a sequence; 0 takes the model's",
         "CTX", integer(0, default_below=1)),
    Flag("-np --parallel", "load.sequences", "the most requests that run at once", "N",
         integer(-1, default_below=1), default=1),
)

SPECULATION = (
    Flag("--spec-type", "load.spec_type", f"what drafts tokens: {', '.join(SPEC_TYPES)}", "TYPE",
         one_of(*SPEC_TYPES)),
    Flag("-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf",
         "load.draft_model", "a smaller model, or a file with the MTP layer", "MODEL",
         repeat=Repeat.REFUSE),
    Flag("--spec-draft-n-max --draft-max --draft", "load.max_drafts",
         "the most tokens to draft at once: 3, or 15 for n-grams", "N", integer(0)),
    Flag("--spec-fixed", "load.fixed_drafts", "always draft that many, even where it is slower"),
    Flag("--spec-synth-len", "load.synthetic_length",
         "for benchmarks: accept drafts at random, L tokens a step; the output is wrong", "L",
         number),
)

SAMPLING = (
    Flag("--temp --temperature", "sampling.temperature", "0 is greedy", "T", number),
    Flag("--top-k", "sampling.top_k", "0 keeps all", "K", _top_k),
    Flag("--top-p", "sampling.top_p", "1 keeps all", "P", number),
    Flag("--min-p", "sampling.min_p", "0 keeps all", "P", number),
    Flag("-s --seed", "sampling.seed", "-1, the default, draws one", "SEED",
         integer(-1, default_below=0)),
    Flag("--repeat-penalty", "sampling.repetition_penalty", "for tokens that have occurred",
         "X", number),
    Flag("--presence-penalty", "sampling.presence_penalty", "for those of the answer", "X", number),
    Flag("--frequency-penalty", "sampling.frequency_penalty", "for each time that one occurs in it",
         "X", number),
    Flag("--repeat-last-n", "sampling.penalty_window", "the tokens that count; -1 for all",
         "N", integer(-1), default=PENALTY_WINDOW),
    Flag("-l --logit-bias", "sampling.logit_bias", "such as 15043+1, or 15043-inf to forbid it",
         "ID+BIAS", _logit_bias, default={}, repeat=Repeat.EXTEND),
)

_PROMPT = (
    Flag("-p --prompt", "prompt", "the user's message", "PROMPT", repeat=Repeat.REFUSE),
    Flag("-f --file", "file", "a file of text that goes before it", "FILE", Path,
         repeat=Repeat.REFUSE),
    Flag("-sys --system-prompt", "system_prompt", "the system prompt", "TEXT",
         repeat=Repeat.REFUSE),
    Flag("-sysf --system-prompt-file", "system_file", "a file that holds it", "FILE", Path,
         repeat=Repeat.REFUSE),
    Flag("-e --escape", "escape", r"read \n, \t and the like in -p and -sys"),
    Flag("--no-escape", "escape", "keep backslashes, as is the default", const=False),
)

_TEMPLATE = (
    Flag("-rea --reasoning", "reasoning", "on, off or auto: sets the template's enable_thinking",
         "MODE", one_of("on", "off", "auto"), default="auto"),
    Flag("--reasoning-effort", "reasoning_effort", "sets its reasoning_effort", "LEVEL"),
    Flag("--chat-template-kwargs", "template_args", "its other variables", "JSON", _json_object),
)

_RAW = Flag("--raw -no-cnv --no-conversation", "raw", "continue the text, with no chat template")

_ANSWER = (
    Flag("-n --predict --n-predict", "n_predict", "the most tokens in an answer; -1 for no limit",
         "N", integer(-2), default=-1),
    Flag("-r --reverse-prompt", "stop", "ends an answer; may be repeated", "TEXT",
         lambda text: [text], repeat=Repeat.EXTEND),
    Flag("-j --json-schema", "json_schema", "the answer is JSON that fits this; {} for any",
         "SCHEMA", repeat=Repeat.REFUSE),
    Flag("-jf --json-schema-file", "json_schema_file", "a file that holds it", "FILE", Path,
         repeat=Repeat.REFUSE),
    Flag("--ignore-eos", "ignore_eos", "go on past the model's stop tokens"),
    Flag("--context-shift", "context_shift", "drop old tokens when the context is full"),
    Flag("--no-context-shift", "context_shift", "stop there, as is the default", const=False),
    Flag("--keep", "keep", "the first tokens, which a shift keeps; -1 for the first prompt", "N",
         integer(-1), default=DEFAULT_KEEP),
)

_BENCH = (
    Flag("-p --n-prompt", "n_prompt", "prompt lengths; 0 omits the test", "N,N", integers(0),
         default=[512, 2048], repeat=Repeat.EXTEND),
    Flag("-n --n-gen", "n_gen", "tokens to generate; 0 omits the test", "N,N", integers(0),
         default=[128], repeat=Repeat.EXTEND),
    Flag("-d --n-depth", "n_depth", "tokens already in the cache", "N,N", integers(0),
         default=[0], repeat=Repeat.EXTEND),
    Flag("-np -npl --parallel", "parallel", "sequences in each step", "N,N", integers(1),
         default=[1], repeat=Repeat.EXTEND),
    Flag("-r --repetitions", "repetitions", "timed runs of each test", "N", integer(1), default=5),
    Flag("-o --output", "output", "md or json", "FORMAT", one_of("md", "json"), default="md"),
)

_PERPLEXITY = (
    Flag("-f --file", "file", "the text to score", "TEXT_FILE", Path, repeat=Repeat.REFUSE),
    Flag("-c --ctx-size", "load.context", "the tokens in a chunk", "CTX", integer(4), default=512),
    Flag("--chunks", "chunks", "stop after N chunks", "N", integer(-1, default_below=1)),
)

_SERVER = (
    Flag("--host", "host", "the address to listen on", "HOST", default="127.0.0.1"),
    Flag("--port", "port", "0 takes a free one", "PORT", _port, default=9931),
    Flag("-a --alias --served-model-name", "alias", "the model's name in answers", "NAME"),
    Flag("--max-queue", "max_queue", "the most requests that wait", "N", integer(0), default=1024),
    Flag("--shutdown-timeout", "shutdown_timeout", "how long requests may run after SIGTERM",
         "SECONDS", integer(0), default=30),
    Flag("--log-disable", "quiet", "log only the address and warnings"),
)

_ACCESS = (
    Flag("--api-key", "api_keys", "requests need one of these; QMILL_API_KEY also sets them",
         "KEY,KEY", _words, repeat=Repeat.EXTEND),
    Flag("--api-key-file", "key_file", "a file with one on each line", "FILE", Path,
         repeat=Repeat.REFUSE),
    Flag("--no-api-key", "no_api_key", "listen beyond loopback without a key"),
    Flag("--cors-origins", "origins", "other sites whose pages may call it, or *", "URL,URL",
         _words, repeat=Repeat.EXTEND),
    Flag("--allowed-hosts", "hosts", "other names for a server without a key, or *", "NAME,NAME",
         _words, repeat=Repeat.EXTEND),
)

_SERVED_CACHE = (
    CONTEXT[0],
    dataclasses.replace(CONTEXT[1], default=None),
    Flag("--cache-tokens", "load.cache_tokens", "the size of the cache that they share", "N",
         integer(1)),
)

# Unless one is given, the checkpoint's recommendation holds, so they have no defaults.
_SERVED_SAMPLING = tuple(
    dataclasses.replace(flag, dest=flag.dest.removeprefix("sampling."), default=None)
    for flag in SAMPLING
)
# fmt: on

_GENERATING = {
    "loading": (*MODEL, *LOADING, *CONTEXT),
    "speculation": SPECULATION,
    "answer": _ANSWER,
    "sampling": SAMPLING,
}

COMMANDS = {
    "run": Command(
        "answer one prompt",
        {"prompt": (*_PROMPT, *_TEMPLATE, _RAW), **_GENERATING},
        ("model", "prompt"),
    ),
    "chat": Command("hold a conversation", {"prompt": (*_PROMPT, *_TEMPLATE), **_GENERATING}),
    "serve": Command(
        "answer other programs, as a web server",
        {
            "server": _SERVER,
            "access": _ACCESS,
            "loading": (*MODEL, *LOADING, *_SERVED_CACHE),
            "speculation": SPECULATION,
            "answers": (_ANSWER[0], *_TEMPLATE),
            "default sampling": _SERVED_SAMPLING,
        },
    ),
    "bench": Command(
        "measure prefill and decode speed",
        {"tests": _BENCH, "loading": (*MODEL, *LOADING), "speculation": SPECULATION},
    ),
    "perplexity": Command(
        "score a text as llama-perplexity does",
        {"text": _PERPLEXITY, "loading": (*MODEL, *LOADING)},
        required=("model", "file"),
    ),
    "inspect": Command("show a model's settings and tensors", {"model": (*MODEL, _DEVICE)}),
}


def reconcile(given: dict[str, Any]) -> None:
    """Where several of llama.cpp's flags stand for one of qmill's settings, sets that from them."""

    def settle(dest: str, value: str, flag: str, overrides: tuple[str, ...] = ()) -> None:
        if given.get(dest, value) not in {value, *overrides}:
            raise UsageError(f"{flag} asks for {value}, and another flag for {given[dest]}")
        given[dest] = value

    if given.get("load.gpu_layers") == 0:
        settle("load.device", "cpu", "-ngl 0", ("auto",))
        del given["load.gpu_layers"]
    if given.get("cpu_experts"):
        given["load.cpu_expert_layers"] = _ALL_LAYERS
    if given.get("split_mode") == "none":
        given["load.tensor_split"] = (1.0,)
    # As in llama.cpp, a split by layers has no main GPU.
    if given.get("main_gpu") and len(given.get("load.tensor_split", ())) <= 1:
        settle("load.device", f"cuda:{given['main_gpu']}", "-mg", ("auto", "cuda"))

    halves = {"-ctk": given.get("key_type"), "-ctv": given.get("value_type")}
    if all(halves.values()) and halves["-ctk"] != halves["-ctv"]:
        raise UsageError("-ctk and -ctv differ, and keys and values share one type: use --kv-type")
    for flag, kv_type in halves.items():
        if kv_type:
            settle("load.kv_type", kv_type, flag)
            if kv_type != "f16" and not all(halves.values()):
                warnings.warn(f"{flag} stores both keys and values as {kv_type}", stacklevel=1)

    if "sampling.logit_bias" in given:
        given["sampling.logit_bias"] = dict(given["sampling.logit_bias"])

    if given.get("n_predict") == -2:  # "Until the context is full."
        given["context_shift"] = False
