"""The server's log, which never holds a prompt, an answer or a key."""

import functools
import logging
import traceback

from qmill._printable import printable

log = logging.getLogger("qmill.server")


@functools.lru_cache(256)
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def log_left_out(what: str, name: str) -> None:
    """An agent sends the same fields and tools with every request, so each is named once."""
    _warn_once(f"left out {what} {printable(name[:64])}")


def log_bug(error: BaseException) -> None:
    """Says where it was raised. Its message may quote the request."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("a request failed with %s:\n%s", type(error).__name__, frames.rstrip())
