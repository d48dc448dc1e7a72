"""Progress bars and log messages for long-running graphs."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from distmarkov.engine.settings import get_setting

_log = logging.getLogger("distmarkov")
_BAR_DELAY_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 30.0


@contextmanager
def track_progress(label: str, n_tasks: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call once for each of `n_tasks` completed tasks.

    A terminal or notebook shows a bar after 0.5 s. Otherwise progress is logged every 30 s.
    """
    configured = get_setting("progress")
    show_bar = (sys.stderr.isatty() or "ipykernel" in sys.modules) if configured is None else configured
    start_time = last_log_time = time.monotonic()
    n_completed = 0
    bar: Any = None

    def advance_progress() -> None:
        nonlocal n_completed, bar, last_log_time
        n_completed += 1
        now = time.monotonic()
        if show_bar and bar is None and now - start_time > _BAR_DELAY_SECONDS:
            from rich.console import Console
            from rich.markup import escape
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            bar.add_task(escape(label), total=n_tasks)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=n_completed)
        elif now - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = now
            _log.info("%s: %d of %d tasks", label, n_completed, n_tasks)

    with ExitStack() as stack:
        yield advance_progress
