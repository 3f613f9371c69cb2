"""llama.cpp's flags that set nothing in qmill. Each is accepted, or refused by its name.

A command's own flag takes precedence over a row here. To make one of these work, declare it in
arguments.py, and move it to the right table of docs/cli.md.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LlamaFlag:
    names: str
    """Its spellings, separated by spaces."""
    accepts: str | None
    """A pattern for the values that ask for what qmill does anyway, or None if there are none. If
    it matches the empty text, the flag may stand without a value."""
    advice: str = ""
    """Why any other use is refused, and what to use instead."""
    commands: tuple[str, ...] = ()
    """Those that the row is for, if not all. The first row that fits is taken."""


_NEVER = None
_BARE = ""
_ANY = ".+"
_ON = "|on|auto|1|true|enabled"
_OFF = "off|0|false|disabled"
_EITHER = f"{_ON}|{_OFF}"
_ZERO = r"0(\.0*)?"
_ONE = r"1(\.0*)?"

SWITCH_VALUES = f"({_EITHER})(,[01])*"
"""What counts as the value of a flag that may stand without one, as in `-fa on`."""

_SAMPLERS = "qmill lacks this sampler: use --temp, --top-k, --top-p and --min-p"
_ROPE = "qmill takes RoPE's settings from the model: change them in its config.json or GGUF file"
_TEMPLATE = "qmill uses the model's own template: for another, format the text and use `run --raw`"
_THINKING = "qmill prints the answer as the model gives it, with any reasoning: drop the flag"
_PROXY = "put a reverse proxy in front of the server"
_DRAFTS = "qmill sets the length of a draft by the acceptance that it measures: drop the flag"
_WHOLE_DRAFT = "a draft model lies whole on the first GPU of the model: drop the flag"
_SERVE = ("serve",)

LLAMA_FLAGS = (
    # The server
    LlamaFlag("--metrics --ui --webui --cache-prompt --slots --no-slots", _BARE, "", _SERVE),
    LlamaFlag("--no-context-shift --no-prefill-assistant", _BARE, "", _SERVE),
    LlamaFlag("--cache-reuse -sps --slot-prompt-similarity --keep", _ANY, "", _SERVE),
    LlamaFlag("--threads-http -to --timeout", _ANY, "", _SERVE),
    LlamaFlag("--reasoning-format", "auto|deepseek", "reasoning always comes apart", _SERVE),
    LlamaFlag("--reasoning-budget", "-1", "--reasoning off turns reasoning off"),
    LlamaFlag("--ssl-key-file --ssl-cert-file --api-prefix --path", _NEVER, _PROXY, _SERVE),
    LlamaFlag("--no-ui --no-webui", _NEVER, "the page is always there: drop the flag", _SERVE),
    LlamaFlag("--no-cache-prompt --slot-save-path", _NEVER, "prompts are always cached, in memory"),
    LlamaFlag("--models-dir --models-preset", _NEVER, "start one server for each model", _SERVE),
    # Placement and memory
    LlamaFlag("-fa --flash-attn", _ON, "qmill always uses flash attention: drop the flag"),
    LlamaFlag("-b --batch-size", "[0-9]+", "give one number; -ub sets the tokens in a step"),
    LlamaFlag("-ot --override-tensor -ncffn --n-cpu-ffn", _NEVER, "use -ngl or --n-cpu-moe"),
    LlamaFlag("-rpc --rpc", _NEVER, "qmill uses the GPUs of one machine: see --device and -ts"),
    LlamaFlag("-nkvo --no-kv-offload", "0", "the cache stays on the GPU: shrink it with -c"),
    LlamaFlag("-kvo --kv-offload -kvu --kv-unified --swa-full -cb --cont-batching", _BARE),
    LlamaFlag("-bs --backend-sampling", _BARE),
    LlamaFlag("--repack --op-offload -nopo --no-op-offload --no-host", _EITHER, "give one value"),
    LlamaFlag("-nr --no-repack", _NEVER, "qmill always repacks its weights: drop the flag"),
    LlamaFlag(
        "--mmap -mmp --no-mmap -dio --direct-io -ndio --no-direct-io", _EITHER, "give one value"
    ),
    LlamaFlag("-lm --load-mode -lzm --lazy-mode", _ANY),
    LlamaFlag("--mlock", _BARE),
    LlamaFlag("-fit --fit", _ON, "qmill fits what -c and -ngl leave open"),
    LlamaFlag("-fitt --fit-target -fitc --fit-ctx", _NEVER, "set the context with -c"),
    LlamaFlag("-dt --defrag-thold -cram --cache-ram -ctxcp --ctx-checkpoints", _ANY),
    LlamaFlag("--list-devices", _NEVER, "`nvidia-smi -L` lists the GPUs for --device cuda:N"),
    # Threads
    LlamaFlag("-tb --threads-batch", "-1", "-t sets the threads for prompts too"),
    LlamaFlag("-C --cpu-mask -Cr --cpu-range --cpu-strict", _NEVER, "run qmill under `taskset`"),
    LlamaFlag("--numa", _NEVER, "run qmill under `numactl`"),
    LlamaFlag("--prio", "0", "run qmill under `nice`"),
    LlamaFlag("--poll", _ANY),
    # The model
    LlamaFlag("-mu --model-url -dr --docker-repo", _NEVER, "give a file, or a hub name with -hf"),
    LlamaFlag("-cl --cache-list", _NEVER, "`hf cache ls` lists the downloaded models"),
    LlamaFlag("--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale", _NEVER, _ROPE),
    LlamaFlag("--yarn-orig-ctx --yarn-ext-factor --yarn-attn-factor", _NEVER, _ROPE),
    LlamaFlag("--yarn-beta-slow --yarn-beta-fast", _NEVER, _ROPE),
    LlamaFlag("--override-kv", _NEVER, "change the setting in the model's file"),
    LlamaFlag("--lora-scaled", _NEVER, "use --lora, and scale the adapter's lora_alpha"),
    LlamaFlag("--control-vector --control-vector-scaled", _NEVER, "only --lora adapts a model"),
    LlamaFlag(
        "-mm --mmproj --image --audio --video", _NEVER, "qmill runs text alone: drop the flag"
    ),
    LlamaFlag("--no-mmproj --no-mmproj-auto --no-mmproj-offload", _BARE),
    LlamaFlag("-embd --embedding --embeddings", "0", "qmill gives no embeddings: drop the flag"),
    # Speculation
    LlamaFlag("-ngld --gpu-layers-draft --spec-draft-ngl", "all|auto|-1|99+", _WHOLE_DRAFT),
    LlamaFlag("-devd --device-draft --spec-draft-device", _NEVER, _WHOLE_DRAFT),
    LlamaFlag("--draft-min --spec-draft-n-min --draft-p-min --spec-draft-p-min", _ZERO, _DRAFTS),
    # Sampling
    LlamaFlag("--typical --typical-p", _ONE, _SAMPLERS),
    LlamaFlag("--top-nsigma --top-n-sigma --adaptive-target", f"-{_ONE}", _SAMPLERS),
    LlamaFlag("--mirostat --dry-multiplier --xtc-probability --dynatemp-range", _ZERO, _SAMPLERS),
    # These tune samplers that the rows above keep off.
    LlamaFlag("--mirostat-lr --mirostat-ent --xtc-threshold --dynatemp-exp --adaptive-decay", _ANY),
    LlamaFlag("--dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker", _ANY),
    LlamaFlag(
        "--samplers --sampler-seq --sampling-seq",
        _NEVER,
        "the order is always top-k, top-p, min-p, temperature: turn one off by its own flag",
    ),
    LlamaFlag("--grammar --grammar-file", _NEVER, "qmill reads no GBNF: use --json-schema"),
    # Prompts and conversations
    LlamaFlag("--jinja", _BARE),
    LlamaFlag("--no-jinja --chat-template --chat-template-file", _NEVER, _TEMPLATE),
    LlamaFlag("--in-prefix --in-suffix --in-prefix-bos", _NEVER, _TEMPLATE),
    LlamaFlag("--reasoning-format", "none|auto", _THINKING),
    LlamaFlag("-cnv --conversation -i --interactive -if --interactive-first", _BARE, "", ("chat",)),
    LlamaFlag(
        "-cnv --conversation -i --interactive -if --interactive-first",
        _NEVER,
        "`qmill chat` holds a conversation, and `qmill run` applies the template to one prompt",
    ),
    LlamaFlag("-st --single-turn", _BARE, "", ("run",)),
    LlamaFlag("-st --single-turn", _NEVER, "use `qmill run`"),
    LlamaFlag("-mli --multiline-input -bf --binary-file", _NEVER, "give the text with -f"),
    LlamaFlag(
        "--prompt-cache --prompt-cache-all --prompt-cache-ro",
        _NEVER,
        "qmill saves no cache to disk: `qmill chat` keeps it from turn to turn",
    ),
    # Output
    LlamaFlag("--no-display-prompt --simple-io --perf --show-timings --progress", _BARE),
    LlamaFlag(
        "--display-prompt --verbose-prompt -sp --special",
        _NEVER,
        "stdout gets the answer alone: drop the flag",
    ),
    LlamaFlag("-co --color --log-colors", _EITHER, "give on, off or auto"),
    LlamaFlag("--log-disable --log-prefix --log-timestamps --no-perf --no-show-timings", _BARE),
    LlamaFlag(
        "-v --verbose --log-verbose -lv --verbosity --log-verbosity --log-file",
        _NEVER,
        "qmill keeps no log: `qmill inspect` shows the model, and 2>FILE saves the messages",
    ),
    # Benchmarks
    LlamaFlag("--no-warmup", _NEVER, "one repetition always warms up: drop the flag", ("bench",)),
    LlamaFlag("--warmup --no-warmup", _BARE),
    LlamaFlag("-pg", _NEVER, "time the prompt with -p, and the decoding after it with -d and -n"),
    LlamaFlag("-oe --output-err", _NEVER, "use -o"),
    LlamaFlag("--delay", "0", "run `qmill bench` once for each test"),
    LlamaFlag(
        "--hellaswag --winogrande --multiple-choice --kl-divergence --kl-divergence-base"
        " --save-all-logits --ppl-stride",
        _NEVER,
        "`qmill perplexity` gives perplexity alone: qmill.Model.logits serves other scores",
    ),
)


def find_llama_flag(name: str, command: str) -> LlamaFlag | None:
    for flag in LLAMA_FLAGS:
        if name in flag.names.split() and (not flag.commands or command in flag.commands):
            return flag
    return None
