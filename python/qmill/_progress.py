"""Progress bars on stderr."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 2


def progress_bar(*, of_bytes: bool = False) -> Progress:
    """Shown on a terminal alone, and gone when it ends. Only bytes move fast enough to animate."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

    output = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn() if of_bytes else TextColumn("{task.completed}/{task.total}"),
        console=output,
        auto_refresh=of_bytes,
        transient=True,
        disable=not output.is_terminal,
    )


@contextlib.contextmanager
def delayed_progress(description: str, total: int, wanted: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call for each item. The bar appears only once the work has taken long."""
    bar = progress_bar()
    task = bar.add_task(description, total=total)
    timer = threading.Timer(_DELAY_SECONDS, bar.start)
    if bar.disable or not wanted:
        yield lambda: None
        return
    bar.live.auto_refresh = True
    timer.start()
    try:
        yield lambda: bar.advance(task)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
