"""What the hub's shared cache holds of a repository, read without the network.

The cache has a folder `snapshots/COMMIT` with the files that any program has fetched from that
commit, and `.no_exist/COMMIT` with an empty file for each name that the commit is known to lack.
"""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import constants

from qmill._hub.choice import (
    INDEX_FILE,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    WEIGHTS_FILE,
    choose_gguf,
    gguf_models,
)


class CachedRepo:
    def __init__(self, repo: str) -> None:
        self._root = Path(constants.HF_HUB_CACHE).expanduser() / f"models/{repo}".replace("/", "--")

    def snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def find(self, tag: str | None) -> Path | None:
        """The whole model that `tag` names, from the latest commit that has one."""
        snapshots = self._snapshots()
        if tag is None:
            for snapshot in snapshots:
                if _has_weights(snapshot) and not self._missing_text_files(snapshot):
                    return snapshot
        first_parts: dict[str, Path] = {}
        for snapshot in snapshots:
            files = [f.relative_to(snapshot).as_posix() for f in snapshot.rglob("*") if f.is_file()]
            for name, parts in gguf_models(files).items():
                first_parts.setdefault(name, snapshot / parts[0])
        chosen = choose_gguf(first_parts, tag)
        return None if chosen is None else first_parts[chosen]

    def shortfall(self, tag: str | None) -> str:
        """Says why `find` found nothing."""
        for snapshot in self._snapshots() if tag is None else ():
            if _has_weights(snapshot):
                missing = " or ".join(self._missing_text_files(snapshot))
                return (
                    f"its cached copy has no {missing}, which the model may need (to run it as it"
                    f" is, name the folder {snapshot})"
                )
        return "the cache has no whole copy of it"

    def record_absent(self, commit: str, files: Collection[str]) -> None:
        """Notes which files for text are not among the commit's `files`, for `find` to know."""
        folder = self._root / ".no_exist" / commit
        with contextlib.suppress(OSError):  # A cache may be read-only.
            for name in (*TOKENIZER_FILES, *TEMPLATE_FILES):
                if name not in files:
                    folder.mkdir(parents=True, exist_ok=True)
                    (folder / name).touch()

    def _snapshots(self) -> list[Path]:
        """That of the main branch, and then the others from the newest."""
        reference = self._root / "refs" / "main"
        main = reference.read_text("ascii").strip() if reference.is_file() else None
        return sorted(
            self._root.glob("snapshots/*"),
            key=lambda snapshot: (snapshot.name != main, -snapshot.stat().st_mtime),
        )

    def _missing_text_files(self, snapshot: Path) -> list[str]:
        """Without its template, a chat model would run on raw prompts, and nothing would fail."""
        settings = snapshot / "tokenizer_config.json"
        has_template = any((snapshot / name).is_file() for name in TEMPLATE_FILES) or (
            settings.is_file() and b'"chat_template"' in settings.read_bytes()
        )
        absent = self._root / ".no_exist" / snapshot.name
        return [
            name
            for name in (*TOKENIZER_FILES, *(() if has_template else TEMPLATE_FILES))
            if not (snapshot / name).is_file() and not (absent / name).exists()
        ]


def _has_weights(snapshot: Path) -> bool:
    if not (snapshot / "config.json").is_file():
        return False
    if (snapshot / WEIGHTS_FILE).is_file():
        return True
    try:
        shards = set(json.loads((snapshot / INDEX_FILE).read_bytes())["weight_map"].values())
        return all((snapshot / shard).is_file() for shard in shards)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
