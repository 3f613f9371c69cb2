"""How the command reads its flags, and those of llama.cpp."""

import math
import random
import re
import shlex
from pathlib import Path

import pytest

from qmill._cli.arguments import COMMANDS
from qmill._cli.flags import UsageError
from qmill._cli.llama_flags import LLAMA_FLAGS
from qmill._cli.parser import parse
from qmill._cli.prompts import given_prompt
from qmill._engine import LoadOptions, Sampling

pytestmark = pytest.mark.filterwarnings("error")

OWN_FLAGS = [flag for command in COMMANDS.values() for flag in command.flags]


def parsed(line):
    return parse(shlex.split(line))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("run -m m -ngl auto -fa -b 4096 --jinja --no-mmap --color -st -p Q", "run m Q"),
        ("run -fa on -co off m --flash-attn=auto --mlock Q -mg 0 -sm layer", "run m Q"),
        ("run -hf m Q -c 0 -n -1 -s -1 -t -1 -np 1 -ngl -1", "run m Q"),
        ("run m Q --mirostat 0 --typical 1.0 --top-nsigma -1 --dry-base 1.75", "run m Q"),
        ("run m Q --repeat_penalty 1.0 --top_k -1 --ctx-size=64", "run m Q --top-k 0 -c 64"),
        ("run m Q -no-cnv -ub 64 -dev CUDA1", "run m Q --raw --chunk 64 --device cuda:1"),
        ("run m Q -dev none", "run m Q --device cpu"),
        ("serve -m m --metrics --jinja -ngl -1 --cache-reuse 256 -np -1", "serve m"),
        ("serve m --api-key a --api-key b --reasoning-format auto", "serve m --api-key a,b"),
        ("chat m -hfd d --draft-max 5 -ngld 99 --draft-min 0", "chat m -md d --spec-draft-n-max 5"),
        ("chat m -cnv -i --no-warmup", "chat m"),
        ("bench -m m -fa 1 -mmp 0 -nkvo 0 -p 1-8*2 -p 20", "bench m -p 1,2,4,8,20"),
        ("bench m -d 0-250+100 -n 3-5 -np 2", "bench m -d 0,100,200 -n 3,4,5 --parallel 2"),
        ("perplexity -m m -f t --chunks -1 -b 512", "perplexity m -f t -c 512"),
    ],
)
def test_llama_cpps_spelling_means_the_same(theirs, ours):
    assert parsed(theirs) == parsed(ours)


def test_flags_set_the_fields_of_the_options():
    args = parsed("run m Q --temp 0.5 --min-p 0 -s 7 -c 99 -np 3 -ctk q8_0 -ctv q8_0 -ngl 0")
    assert args.sampling == Sampling(temperature=0.5, min_p=0, seed=7, penalty_window=64)
    load = args.load
    assert (load.context, load.sequences, load.kv_type, load.device) == (99, 3, "int8", "cpu")
    args = parse(shlex.split("run m Q -l 5+1.5 -l 6-inf --repeat-penalty 1.1 --repeat-last-n -1"))
    assert args.sampling == Sampling(repetition_penalty=1.1, logit_bias={5: 1.5, 6: -math.inf})
    assert parsed("run m Q").sampling == Sampling(penalty_window=64)
    assert parsed("run m Q -ngl 20").load.gpu_layers == 20
    assert parsed("run m Q -ngl all").load.gpu_layers > 1000
    assert parsed("serve m -ngl 99 -ncmoe 7").load.cpu_expert_layers == 7
    assert parsed("bench m -cmoe").load.cpu_expert_layers > 1000
    assert parsed("run m Q -mg 2").load.device == "cuda:2"
    assert parsed("run m Q -dev CUDA2,CUDA0").load.device == "cuda:2,cuda:0"
    assert parsed("run m Q -ts 3,1.5 -mg 1").load == LoadOptions(sequences=1, tensor_split=(3, 1.5))
    assert parsed("serve m -ts 3,1 -sm none").load.tensor_split == (1,)
    assert not parsed("run m Q -n -2 --context-shift").context_shift


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m -fa off", "-fa off is not supported: qmill always"),
        ("bench m -fa 0,1", "-fa 0,1 is not supported"),
        ("run m -nkvo", "-nkvo is not supported: .* -c"),
        ("run m -ts 3,x", "must be a number"),
        ("run m -sm row", "by layers alone"),
        ("serve m --port 65536", "at most 65535"),
        ("serve m --ssl-key-file k", "reverse proxy"),
        ("run m -sp", "-sp is not supported"),
        ("run m -cnv", "`qmill chat`"),
        ("run m --mirostat 2", "--mirostat 2 is not supported: .*--top-p"),
        ("run m -ctk q4_0", "-ctk q4_0: .*nvfp4"),
        ("run m -ctk q8_0 -ctv f16", "-ctk and -ctv differ"),
        ("run m -ctk f16 --kv-type fp8", "-ctk asks for f16, and another flag for fp8"),
        ("run m -ngl 0 --device cuda", "-ngl 0 asks for cpu"),
        ("run m -dev CUDA0/CUDA1", "with commas"),
        ("run m --lora a --lora b", "--lora differs .* only one PATH"),
        ("run m -p a --prompt b", "--prompt differs from the -p"),
        ("run -m a -hf b", "-hf differs from the -m"),
        ("run m a -p b", "unexpected argument 'a'"),
        ("run m -nx 1", "unknown flag -nx"),
        ("run m -n", "-n needs a value"),
        ("run m --raw=no", "--raw takes no value"),
        ("run -p Q", "MODEL is required"),
        ("perplexity m", "-f TEXT_FILE is required"),
        ("inspect m --quant Q8_0", "--quant is a flag of `qmill run`.*not of `qmill inspect`"),
        ("bench m -t 1,2", "-t 1,2: must be one whole number"),
        ("bench m -p 0-8*2", "more than 4096 values"),
        ("bench m -p 8-1", "must list numbers"),
        ("-m m -p Q", "start with a command: run"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(line, message):
    with pytest.raises(UsageError, match=message):
        parsed(line)


def test_what_goes_beyond_the_typed_flags_is_reported():
    with pytest.warns(UserWarning, match="--temp differs .* the last one holds"):
        assert parsed("run m --temp 1 --temp 0").sampling.temperature == 0
    with pytest.warns(UserWarning, match="-ctk stores both keys and values as int8"):
        assert parsed("run m -ctk q8_0").load.kv_type == "int8"


@pytest.mark.parametrize("prompt", ["-5", "- a list", "-v means what?", "--", "-h", "-ngl", ""])
def test_a_prompt_may_start_with_a_dash(prompt):
    for words in (["-p", prompt], [f"--prompt={prompt}"], ["--", prompt]):
        assert parse(["run", "m", *words]).prompt == prompt
    if prompt not in {"--", "-h", "-ngl"}:
        assert parse(["run", "m", prompt, "-n", "1"]).prompt == prompt


def test_backslashes_are_escapes_only_when_asked():
    typed = r"é\n\t\\n\xc3\xa9\d"
    assert given_prompt(parse(["run", "m", typed])) == typed
    assert given_prompt(parse(["run", "m", typed, "-e"])) == "é\n\t\\né\\d"


def test_any_line_parses_or_is_refused():
    names = [name for flag in (*OWN_FLAGS, *LLAMA_FLAGS) for name in flag.names.split()]
    values = ["0", "1", "-1", "on", "0.5", "1,2", "q8_0", "", "--", "text"]
    generator, outcomes = random.Random(0), set()
    for _ in range(3000):
        words = [generator.choice(generator.choice([names, values])) for _ in range(3)]
        try:
            outcomes.add(type(parse([generator.choice(list(COMMANDS)), "m", *words])).__name__)
        except (UsageError, ValueError, UserWarning) as error:
            outcomes.add(type(error).__name__)
    assert {"Namespace", "UsageError"} <= outcomes


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_lists_each_flag(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    shown = set(re.findall(r"-[\w-]+", capsys.readouterr().out))
    assert {name for flag in COMMANDS[command].flags for name in flag.names.split()} <= shown


def test_the_manual_names_each_flag():
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    named = set(re.findall(r"-[\w-]+", "".join(page.read_text("utf-8") for page in pages)))
    flags = (*OWN_FLAGS, *LLAMA_FLAGS)
    assert [flag.names for flag in flags if named.isdisjoint(flag.names.split())] == []
