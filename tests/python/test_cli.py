"""The `qmill` command, run as a user runs it."""

import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

import qmill
from qmill._cli import chat
from qmill._cli.chat import fit_turns
from qmill._cli.parser import parse
from qmill._text import load_tokenizer
from support.checkpoints import TRAINING_TEXT, edit_json, load_reference, reference_logits
from support.gguf_files import finish

ENVIRONMENT = os.environ | {"HF_HUB_OFFLINE": "1", "LC_ALL": "C"}


def command(*args, python=()):
    return [sys.executable, *python, "-m", "qmill", *map(str, args)]


def run(*args, input=b"", python=()):
    return subprocess.run(
        command(*args, python=python),
        input=input,
        capture_output=True,
        env=ENVIRONMENT,
        timeout=120,
        check=False,
    )


def output_of(*args, **options):
    result = run(*args, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode()


def assert_fails_in_one_line(result, message):
    assert result.returncode in (1, 2)
    assert result.stdout == b""
    assert re.fullmatch(f"qmill: error: .*{message}.*\n", result.stderr.decode())


def test_run_prints_what_generate_yields(device, tiny_gguf):
    model = qmill.Model(tiny_gguf, device)
    for raw in (False, True):
        expected = "".join(model.generate("Grüße", 20, 0.7, seed=3, raw=raw))
        flags = ["-p", "Grüße", "-n", 20, "--temp", 0.7, "-s", 3, *["--raw"] * raw]
        assert output_of("run", "-m", tiny_gguf, "--device", device, *flags) == expected + "\n"


def test_run_joins_piped_text_a_file_and_an_argument(tiny, tmp_path):
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "one\ntwo\n\nthree\n\n- four"},
    ]
    expected = "".join(qmill.Model(tiny, "cpu").generate(messages, 12, 0)) + "\n"
    flags = ["-sys", "Be brief", "-n", 12, "--temp", 0, "-dev", "none", "-ngl", 2, "-fa", "on"]
    file = tmp_path / "prompt.txt"
    file.write_text("three\n", encoding="utf-8-sig", newline="\r\n")
    piped = b"\xef\xbb\xbfone\r\ntwo\r\n"
    assert output_of("run", tiny, "- four", "-f", file, *flags, input=piped) == expected
    assert output_of("run", tiny, *flags, input=messages[1]["content"].encode()) == expected


@pytest.mark.parametrize("name", ["run", "chat"])
def test_flags_set_the_templates_variables(folder, name):
    template = "{{ messages[0].content }} {{ enable_thinking }} {{ reasoning_effort }} {{ a.b }}"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    expected = "".join(qmill.Model(folder, "cpu").generate("Hi False low 7", 12, 0, raw=True))
    flags = [
        "-rea",
        "off",
        "--reasoning-effort",
        "low",
        "--chat-template-kwargs",
        '{"a": {"b": 7}}',
    ]
    assert output_of(name, folder, "-p", "Hi", "-n", 12, "--temp", 0, *flags) == expected + "\n"


def test_run_refuses_piped_text_past_its_limit(tiny):
    assert_fails_in_one_line(run("run", tiny, input=b"y\n" * 2**23), "limit for a prompt")


def test_the_command_never_imports_torch(tiny):
    result = run("run", tiny, "-p", "Hi", "-n", 1, python=["-X", "importtime"])
    assert result.returncode == 0
    assert b"tokenizers" in result.stderr
    assert not re.search(rb"\| +torch\.", result.stderr)


def test_chat_remembers_until_it_is_cleared(tiny):
    model = qmill.Model(tiny, "cpu", chunk=1)
    hello, again = ({"role": "user", "content": text} for text in ("Hello", "Again"))
    first = "".join(model.generate([hello], 8, 0))
    second = "".join(model.generate([hello, {"role": "assistant", "content": first}, again], 8, 0))
    flags = ["--device", "cpu", "--chunk", 1, "-n", 8, "--temp", 0]
    typed = b"\xef\xbb\xbfHello\r\n\nAgain\n/clear\nHello\n/exit\nUnread\n"
    assert output_of("chat", tiny, *flags, input=typed) == f"{first}\n{second}\n{first}\n"


def test_ctrl_c_before_an_answer_starts_leaves_that_turn_empty(tiny, monkeypatch, capsys):
    seen = []

    def interrupted_once(tokenizer, system, turns, *rest):
        seen.append([turn["content"] for turn in turns])
        if len(seen) == 2:
            raise KeyboardInterrupt
        return fit_turns(tokenizer, system, turns, *rest)

    monkeypatch.setattr(chat, "fit_turns", interrupted_once)
    monkeypatch.setattr(chat, "_lines", lambda *_: ["One", "Two", "Three"])
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    chat.main(parse(["chat", str(tiny), "-dev", "cpu", "-n", "8", "--temp", "0"]))
    first_answer = seen[1][1]
    assert first_answer
    assert seen[2] == ["One", first_answer, "Two", "", "Three"]


def test_chat_goes_on_past_the_context_only_with_a_shift(tiny):
    args = ["chat", tiny, "-p", "First", "-c", 64, "-n", 8, "--temp", 0]
    shifted = run(*args, "--context-shift", input=b"Hello\n" * 9)
    assert shifted.returncode == 0, shifted.stderr
    assert shifted.stderr.count(b" generated") == 10
    assert b"messages are dropped" in shifted.stderr
    stopped = run(*args, input=b"Hello\n" * 9)
    assert stopped.returncode == 1
    assert b"--context-shift" in stopped.stderr


def test_a_shift_drops_whole_old_turns_and_keeps_the_system_prompt(tiny):
    tokenizer, system = load_tokenizer(tiny), [{"role": "system", "content": "Be brief"}]
    turns = [{"role": ("user", "assistant")[i % 2], "content": f"Turn {i}"} for i in range(15)]
    prompts = [tokenizer.encode_prompt(system + turns[i:], False) for i in range(0, 15, 2)]
    for context in range(1, len(prompts[0].ids) + 3):
        fitting = [prompt for prompt in prompts if 2 * len(prompt.ids) <= context] + prompts[-1:]
        expected = prompts[0] if len(prompts[0].ids) < context else fitting[0]
        kept, prompt = fit_turns(tokenizer, system, turns, context)
        assert (kept, prompt) == (turns[2 * prompts.index(expected) :], expected)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_chat_refuses_input_in_another_encoding(tiny, encoding):
    text = "Hi\n" if encoding == "utf-16-le" else "Café\n"
    assert_fails_in_one_line(run("chat", tiny, input=text.encode(encoding)), "the input.*UTF-8")


def test_bench_prints_llama_benchs_fields(device, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    flags = [
        "--device",
        device,
        "-p",
        "0,16",
        "-n",
        4,
        "-d",
        8,
        "--parallel",
        "1,3",
        "-r",
        2,
    ]
    rows = json.loads(output_of("bench", folder, *flags, "-o", "json"))
    tests = [(r["n_prompt"], r["n_gen"], r["n_depth"], r["n_parallel"]) for r in rows]
    assert tests == [(16, 0, 8, 1), (0, 4, 8, 1), (16, 0, 8, 3), (0, 4, 8, 3)]
    assert all(r["avg_ts"] > 0 and r["stddev_ts"] >= 0 for r in rows)


def test_perplexity_scores_the_second_half_of_each_chunk(device, tiny, tmp_path):
    text = "\n".join([TRAINING_TEXT] * 3)
    ids, model, losses = load_tokenizer(tiny).encode(text), load_reference(tiny), []
    for start in range(0, len(ids) - 63, 64):
        chunk = [0, *ids[start + 1 : start + 64]]
        scores = torch.from_numpy(reference_logits(model, chunk)).log_softmax(-1)
        losses += [-scores[i, chunk[i + 1]] for i in range(32, 63)]

    file = tmp_path / "text.txt"
    file.write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    printed = output_of("perplexity", tiny, "-f", file, "-c", 64, "--device", device)
    assert float(printed.split()[2]) == pytest.approx(np.exp(np.mean(losses)), rel=2e-3)


def test_inspect_lists_settings_and_tensors(tiny, tiny_gguf):
    assert re.search(r"hidden_size +256", output_of("inspect", tiny))
    assert re.search(
        r"blk\.\*\.ffn_up\.weight +F32 +384 x 256 +2 ", output_of("inspect", tiny_gguf)
    )


def test_control_characters_in_metadata_do_not_reach_the_terminal(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_name("[bold]a\x1b[2Jb")
    writer.add_array("key\x07", ["\x9b", "\u202e"])
    writer.add_tensor("tensor\r\x1b", np.zeros(1, np.float32))
    finish(writer)
    output = output_of("inspect", tmp_path / "m.gguf")
    assert r"[bold]a\x1b[2Jb" in output
    assert output.replace("\n", "").isprintable()


def test_control_characters_in_an_answer_reach_a_pipe_and_no_terminal(folder):
    decoder = {"type": "Replace", "pattern": {"Regex": ".+"}, "content": "\x1b[2J"}
    edit_json(folder / "tokenizer.json", decoder=decoder)
    args = ["run", folder, "-p", "Hi", "-n", 1, "--temp", 0]
    assert output_of(*args) == "\x1b[2J\n"
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", 0) as screen, os.fdopen(theirs, "wb", 0) as terminal:
        subprocess.run(
            command(*args), input=b"", stdout=terminal, env=ENVIRONMENT, timeout=120, check=True
        )
        assert screen.read(7) == rb"\x1b[2J"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["-p", "word " * 50, "-c", 16],
            r"prompt has \d+ tokens, and the context holds 16",
        ),
        (["-p", "a\udcff"], "not valid UTF-8"),
        (["-p", "Hi", "--lora", "adapter"], "adapter is not the folder of a PEFT adapter"),
        (["-p", "Hi", "--quant", "Q9"], "Q9"),
        (["-p", "Hi", "--device", "cuda:99"], "cuda:99"),
        (["-p", "Hi", "--temp", "-1"], "temperature"),
        (["-p", "Hi", "-c", 2**40], "context"),
        (["-p", "Hi", "--novel"], "--novel"),
        (["-p", "Hi", "-sys", "Be brief", "--raw"], "drop -sys or --raw"),
        (["-p", "Hi", "-rea", "off", "--raw"], "no chat template .* enable_thinking"),
        (["-f", "/dev/zero"], "zero bytes"),
        ([], "-p"),
    ],
)
def test_a_bad_option_is_one_line(tiny, flags, message):
    assert_fails_in_one_line(run("run", tiny, *flags), message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "no such file"),
        (lambda data: b"", "empty|GGUF"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:1000], "truncated"),
        (lambda data: b"PK" + data[2:], "GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (lambda data: data.replace(b"llama", b"mamb\xff"), "mamb"),
    ],
)
def test_a_bad_file_is_one_line(tiny_gguf, tmp_path, damage, message):
    path = tmp_path / "model.gguf"
    if damage:
        path.write_bytes(damage(tiny_gguf.read_bytes()))
    assert_fails_in_one_line(run("run", path, "-p", "Hi"), f"model.gguf.*({message})")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"Short.", "lower -c"),
        ("Wide".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_text_is_one_line(tiny, tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    assert_fails_in_one_line(run("perplexity", tiny, "-f", tmp_path / "text"), message)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGPIPE])
def test_ctrl_c_and_a_closed_pipe_stop_quietly(device, folder, stop):
    edit_json(folder / "config.json", max_position_embeddings=100_000, eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    (folder / "generation_config.json").unlink()
    with subprocess.Popen(
        command("run", folder, "-p", "Hi", "--raw", "--device", device, "-s", 0),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=ENVIRONMENT,
        # A shell has the jobs that it starts in the background ignore SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        assert process.stdout.read(1)
        if stop == signal.SIGINT:
            process.send_signal(stop)
        else:
            process.stdout.close()
        assert process.wait(60) == 128 + stop
        assert process.stderr.read().strip() == b""


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_the_default_context_fits_under_a_ulimit(folder, limit):
    edit_json(folder / "config.json", max_position_embeddings=2**23)  # Its cache takes 8.6 GB.
    result = subprocess.run(
        command("run", folder, "Hi", "-n", 2, "--device", "cpu", "-t", 8),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        # These libraries reserve memory for each core, and the limit here is fixed.
        env=ENVIRONMENT | {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(limit, (3 << 29, 3 << 29)),
        timeout=120,
        check=False,
    )
    assert result.returncode == 0, result.stderr
