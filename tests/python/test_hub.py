"""Which files a hub name stands for."""

import huggingface_hub
import pytest

from qmill._hub import choose_files, locate

FOLDER = ["config.json", "model-00001-of-00001.safetensors", "tokenizer.json"]
PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
GGUFS = [
    "m-Q4_K_M.gguf",
    "m-IQ4_K_M.gguf",
    "m.f16.gguf",
    "m-bf16.gguf",
    "mmproj-f16.gguf",
    *PARTS,
]


@pytest.mark.parametrize(
    ("files", "tag", "expected"),
    [
        (
            [*FOLDER, "consolidated.safetensors", "onnx/model.safetensors", *GGUFS],
            None,
            FOLDER,
        ),
        (["config.json", *GGUFS], None, ["m-Q4_K_M.gguf"]),
        ([*FOLDER, *GGUFS], "F16", ["m.f16.gguf"]),
        (GGUFS, "q8_0", PARTS),
        (["only.gguf"], None, ["only.gguf"]),
    ],
)
def test_the_files_of_a_model_are_chosen(files, tag, expected):
    assert choose_files("org/repo", files, tag) == expected


def test_an_absent_type_lists_the_choices():
    with pytest.raises(FileNotFoundError, match=r"no Q4_K file.*m-Q4_K_M\.gguf"):
        choose_files("org/repo", GGUFS, "Q4_K")


def test_the_cache_serves_when_the_hub_is_unreachable(tmp_path, monkeypatch):
    repo, commit = tmp_path / "models--org--repo", "0" * 40
    file = repo / "snapshots" / commit / "m-Q4_0.gguf"
    file.parent.mkdir(parents=True)
    file.touch()
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)

    def unreachable(repo):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert locate("org/repo:Q4_0") == file
    with pytest.raises(FileNotFoundError, match=r"org/other .* no route"):
        locate("org/other")
