"""Which files a hub name stands for, and how they are found when the hub fails."""

import json
import shutil

import pytest
from huggingface_hub import constants

from qmill._hub import download, locate
from qmill._hub.choice import choose_files
from support.mock_hub import MockHub

FOLDER = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
SHARDS = ["model.safetensors.index.json", "model-1-of-2.safetensors", "model-2-of-2.safetensors"]
PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
GGUFS = [
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-IQ4_K_M.gguf",
    "m.f16.gguf",
    "m-bf16.gguf",
    "mmproj-f16.gguf",
    *PARTS,
]


def contents(*names):
    index = json.dumps({"weight_map": {"a": SHARDS[1], "b": SHARDS[2]}}).encode()
    return {name: index if name == SHARDS[0] else b"{}" for name in names}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # Only a test of a hub that fails should depend on how long an answer takes.
    monkeypatch.setattr(download, "CACHED_WAIT_SECONDS", 60)
    yield server
    server.close()


@pytest.mark.parametrize(
    ("files", "tag", "expected"),
    [
        ([*FOLDER, "consolidated.safetensors", "onnx/model.safetensors", *GGUFS], None, FOLDER),
        ([*FOLDER, *SHARDS, "model.fp16.safetensors"], None, FOLDER),
        ([*SHARDS, "config.json"], None, ["config.json", *SHARDS]),
        (["config.json", *GGUFS], None, ["m-Q4_K_M.gguf"]),
        ([*FOLDER, *GGUFS], "F16", ["m.f16.gguf"]),
        (GGUFS, "q8_0", PARTS),
        (GGUFS, "UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        (GGUFS, "m-bf16.gguf", ["m-bf16.gguf"]),
        (GGUFS, PARTS[1], PARTS),
        (GGUFS, "m-Q8_0-00001-of-00002.gguf", PARTS),
        (["m-f16.gguf", *PARTS], None, PARTS),
        (["imatrix.gguf", "m-Q6_K.gguf", "m-Q5_K.gguf", "a-mmproj.gguf"], None, ["m-Q5_K.gguf"]),
        (["mtp-m-Q4_0.gguf", "m-big-one-Q4_0.gguf"], "Q4_0", ["m-big-one-Q4_0.gguf"]),
        (["m-Q4_0-imatrix.gguf", "m-Q4_0_4_4.gguf"], "Q4_0", ["m-Q4_0-imatrix.gguf"]),
    ],
)
def test_the_files_of_a_model_are_chosen(files, tag, expected):
    assert choose_files("org/repo", files, tag) == expected


def test_a_folder_comes_with_every_file_of_settings_that_is_read():
    settings = [
        "generation_config.json",
        "quantize_config.json",
        "quant_config.json",
        "added_tokens.json",
        "special_tokens_map.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/tool_use.jinja",
    ]
    files = [*FOLDER, *settings, "README.md", "original/config.json", "vocab.json"]
    assert set(choose_files("org/repo", files, None)) == {*FOLDER, *settings}


def test_an_absent_type_lists_the_choices():
    with pytest.raises(FileNotFoundError, match=r"no Q4_K file.*m-Q4_K_M\.gguf"):
        choose_files("org/repo", GGUFS, "Q4_K")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("org/repo:m-bf16.gguf", ["m-bf16.gguf"]),
        ("org/repo:latest", ["m-Q4_K_M.gguf"]),
        (f"org/repo:{PARTS[0]}", PARTS),
        ("hf.co/org/repo:Q8_0", PARTS),
        ("https://huggingface.co/org/repo", ["m-Q4_K_M.gguf"]),
        ("https://huggingface.co/org/repo/resolve/main/m.f16.gguf?download=true", ["m.f16.gguf"]),
    ],
)
def test_a_name_fetches_its_files_and_no_others(hub, name, expected):
    hub.files = contents(*GGUFS)
    assert locate(name).as_posix().endswith(f"{hub.commit}/{expected[0]}")
    assert hub.fetched == expected


def test_a_file_overrules_the_tag(hub):
    hub.files = contents(*GGUFS)
    assert locate("org/repo:Q8_0", "m-bf16.gguf").name == "m-bf16.gguf"


def test_a_missing_local_file_is_not_looked_for_on_the_hub(hub):
    with pytest.raises(FileNotFoundError, match="no such file"):
        locate("models/m.gguf")
    assert hub.requests == 0


def test_a_cached_model_takes_one_request_and_prints_nothing(hub, capfd):
    hub.files = contents(*FOLDER)
    folder = locate("org/repo")
    hub.requests = 0
    capfd.readouterr()
    assert locate("org/repo") == locate("org/repo", offline=True) == folder
    assert hub.requests == 1
    assert capfd.readouterr() == ("", "")


def test_a_new_commit_fetches_only_what_changed(hub):
    hub.files = contents(*FOLDER)
    locate("org/repo")
    hub.commit, hub.files["config.json"], hub.fetched = "b" * 40, b"new", []
    assert (locate("org/repo") / "config.json").read_bytes() == b"new"
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize("service", ["listing", "files"])
@pytest.mark.parametrize("fault", ["silent", "trickle", 401, 429, 503, "closed"])
def test_the_cache_serves_when_the_hub_fails(hub, service, fault, monkeypatch, capfd, caplog):
    hub.files = contents("m-Q4_0.gguf")
    file = locate("org/repo")
    capfd.readouterr()
    monkeypatch.setattr(download, "CACHED_WAIT_SECONDS", 0.2)
    hub.commit, hub.faults = "b" * 40, {service: fault}
    if fault == "closed":
        hub.close()
    assert locate("org/repo") == file
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_without_a_cached_copy_the_hubs_fault_is_named(hub, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no such model, or needs `hf auth login`"):
        locate("org/other")
    hub.faults = {"listing": 503}
    with pytest.raises(FileNotFoundError, match=r"cannot be reached .*503"):
        locate("org/repo")
    monkeypatch.setattr(download, "UNCACHED_WAIT_SECONDS", 0.2)
    hub.faults = {"listing": "trickle"}
    with pytest.raises(FileNotFoundError, match=r"no answer in 0\.2 s"):
        locate("org/repo")


def test_a_gated_repository_says_so_and_takes_a_token(hub):
    hub.files, hub.token = contents(*FOLDER), "secret"
    with pytest.raises(PermissionError, match=r"gated.*`hf auth login`"):
        locate("org/repo")
    assert (locate("org/repo", token="secret") / "config.json").exists()


def test_files_of_older_commits_are_found_and_the_latest_wins(hub):
    hub.files = contents(*GGUFS)
    split, _ = locate("org/repo:Q8_0"), locate("org/repo:F16")
    hub.commit = "b" * 40
    latest = locate("org/repo:F16")
    assert locate("org/repo:Q8_0", offline=True) == split
    assert locate("org/repo:F16", offline=True) == latest
    hub.files = contents("m.f16.gguf")
    assert locate("org/repo:Q8_0") == split


@pytest.mark.parametrize(
    ("files", "lost", "message"),
    [
        (PARTS, PARTS[1], "no whole copy"),
        ([*FOLDER[:3], *SHARDS], SHARDS[2], "no whole copy"),
        (FOLDER, "tokenizer_config.json", "no tokenizer_config.json"),
        ([*FOLDER, "chat_template.jinja"], "chat_template.jinja", "no chat_template.jinja,"),
        ([*FOLDER, "chat_template.json"], "chat_template.json", "no chat_template.json,"),
    ],
)
def test_a_partial_copy_does_not_serve_and_is_completed(hub, tmp_path, files, lost, message):
    hub.files = contents(*files)
    model = locate("org/repo")
    assert locate("org/repo", offline=True) == model
    (file,) = tmp_path.glob(f"cache/*/snapshots/*/{lost}")
    file.resolve().unlink()
    with pytest.raises(FileNotFoundError, match=message):
        locate("org/repo", offline=True)
    file.unlink(missing_ok=True)
    assert locate("org/repo") == model
    assert file.is_file()


def test_a_copy_that_another_program_made_serves_only_with_its_template(hub, tmp_path):
    hub.files = contents(*FOLDER)
    folder = locate("org/repo")
    shutil.rmtree(folder.parents[1] / ".no_exist")
    with pytest.raises(FileNotFoundError, match=f"chat_template.*name the folder {folder}"):
        locate("org/repo", offline=True)
    (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    assert locate("org/repo", offline=True) == folder
