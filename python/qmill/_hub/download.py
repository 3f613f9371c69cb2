"""Brings the cache up to date with the hub, or makes do with it if the hub does not answer."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from qmill._hub.cache import CachedRepo
from qmill._hub.choice import choose_files

_T = TypeVar("_T")

# How long the hub may take to answer, when the cache can stand in for it and when it cannot.
CACHED_WAIT_SECONDS = 2.0
UNCACHED_WAIT_SECONDS = 30.0


@dataclass(frozen=True)
class _Listing:
    commit: str
    files: list[str]


def fetch(repo: str, tag: str | None, offline: bool, token: str | None) -> Path:
    """The GGUF file or the folder in the cache."""
    cache = CachedRepo(repo)
    cached = cache.find(tag)
    if offline:
        if cached is None:
            raise FileNotFoundError(f"{repo} is not a file or folder, and {cache.shortfall(tag)}")
        return cached
    try:
        return _update(repo, tag, token, CACHED_WAIT_SECONDS if cached else UNCACHED_WAIT_SECONDS)
    except OSError:
        if cached is None:
            raise
        return cached


def _update(repo: str, tag: str | None, token: str | None, seconds: float) -> Path:
    cache = CachedRepo(repo)
    try:
        listing = _within(seconds, lambda: _list(repo, token, seconds))
    except Exception as error:  # Its HTTP client, whose errors these are, changes by version.
        raise _failure(
            repo,
            error,
            FileNotFoundError(
                f"{repo} is not a file or folder, the hub cannot be reached ({_first_line(error)}),"
                f" and {cache.shortfall(tag)}"
            ),
        ) from error

    files = choose_files(repo, listing.files, tag)
    snapshot = cache.snapshot(listing.commit)
    if missing := [file for file in files if not (snapshot / file).is_file()]:
        try:
            # Listings and files come from different services, and a download retries for minutes.
            url = hub.hf_hub_url(repo, missing[0])
            _within(seconds, lambda: hub.get_hf_file_metadata(url, token=token, timeout=seconds))
            for file in missing:
                hub.hf_hub_download(repo, file, token=token)
        except Exception as error:
            other = OSError(f"cannot download {repo}: {_first_line(error)}")
            raise _failure(repo, error, other) from error
        if not all((snapshot / file).is_file() for file in missing):
            raise OSError(f"{repo} changed while it was being downloaded: try again")
    if files[0].endswith(".gguf"):
        return snapshot / files[0]
    cache.record_absent(listing.commit, listing.files)
    return snapshot


def _list(repo: str, token: str | None, seconds: float) -> _Listing:
    api = hub.HfApi(hub.constants.ENDPOINT)
    info = api.model_info(repo, token=token, timeout=seconds)
    if not info.sha or not info.sha.isalnum():
        raise ValueError("its answer names no commit")
    return _Listing(info.sha, [file.rfilename for file in info.siblings or ()])


def _within(seconds: float, request: Callable[[], _T]) -> _T:
    """A client's own timeout covers neither a name lookup nor an answer that trickles in."""
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(request())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # An executor's thread would delay the exit.
    if not wait([result], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} s")
    return result.result()


def _failure(repo: str, error: Exception, otherwise: OSError) -> OSError:
    """What to raise for the hub's `error`: a refusal of access has its own advice."""
    if isinstance(error, GatedRepoError):
        return PermissionError(
            f"{repo} is gated: ask for access at {hub.constants.ENDPOINT}/{repo}, and then run"
            " `hf auth login`"
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, RepositoryNotFoundError) or status in {401, 403, 404}:
        return FileNotFoundError(
            f"{repo} is not a file or folder, and the hub has no such model, or needs"
            f" `hf auth login` for it (HTTP {status})"
        )
    return otherwise


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
