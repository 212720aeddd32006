"""Tell the user on stderr how a run is going: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def say(self, message: str) -> None:
        if self._enabled:
            print(message, file=sys.stderr, flush=True)

    @contextmanager
    def stage(
        self, name: str, total: int, done: int = 0, unit: str = "images", scale: int = 1
    ) -> Iterator[Callable[[int], None]]:
        """Yields a function that counts more as done. scale: how many make a `unit`."""
        started, done_before = time.monotonic(), done

        with self._display(name, total, done) as show:

            def advance(count: int) -> None:
                nonlocal done
                done += count
                rate = (done - done_before) / max(time.monotonic() - started, 1e-3)
                left = timedelta(seconds=round((total - done) / (rate or 1)))
                share = f"{done // scale:,}/{total // scale:,} {unit}"
                show(done, f"{share}, {rate / scale:,.0f} {unit}/s, {left} left")

            yield advance

    @contextmanager
    def _display(self, name: str, total: int, done: int) -> Iterator[Callable[[int, str], None]]:
        if self._enabled and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = (name, progress.BarColumn(), progress.TextColumn("{task.description}"))
            with progress.Progress(*columns, console=Console(stderr=True)) as bar:
                task = bar.add_task("", total=total, completed=done)
                yield lambda done, status: bar.update(task, completed=done, description=status)
            return
        last_line = time.monotonic()

        def print_line(done: int, status: str) -> None:
            nonlocal last_line
            if done == total or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                self.say(f"{name}: {status}")

        yield print_line
