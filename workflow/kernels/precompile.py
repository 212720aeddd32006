"""Compile a job's rendering kernels in child processes, while the job compiles those for reading.

Numba compiles one function at a time in a process. A child runs its kernels on one small mask,
which puts them in the cache. A job that reaches such a kernel first waits for its file lock.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import numpy as np

from workflow.kernels.backend import CPU
from workflow.kernels.compiler import count_compiled, is_uncompiled, on_first_compile
from workflow.kernels.masks import merge, roi_align
from workflow.kernels.masks.spans import Spans

_COMPILING = "Compiling the kernels. This happens once: they are cached for later runs."
_SECONDS_BETWEEN_LINES = 3
# The child imports neither the caller's main module, as multiprocessing's would, nor Dask.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m."


@contextmanager
def compiling(
    say: Callable[[str], None], in_children: bool, target_dtype: str | None
) -> Iterator[None]:
    """Report a job's compilation, if it needs any, and share it out.

    target_dtype: of the job's mask targets; None if it has none.
    """
    calls = ["render_masks()"] * (in_children and is_uncompiled(merge._merge))
    if in_children and target_dtype and is_uncompiled(roi_align._span_targets):
        calls.append(f"render_targets({target_dtype!r})")
    with ExitStack() as held:
        announce = cache(partial(say, _COMPILING))
        held.enter_context(on_first_compile(announce))
        for call in calls:  # If one fails, the job compiles its kernels and meets the same error.
            command, quiet = [sys.executable, "-c", _PROGRAM + call, *sys.path], subprocess.DEVNULL
            held.enter_context(subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet))
        if calls:
            announce()
            held.callback((done := threading.Event()).set)
            threading.Thread(target=_report, args=(say, done), daemon=True).start()
        yield


def _report(say: Callable[[str], None], done: threading.Event) -> None:
    started, reported = time.time(), 0
    while not done.wait(_SECONDS_BETWEEN_LINES):
        if (count := count_compiled(started)) > reported:
            say(f"Compiling: {count} kernels are done")
            reported = count


def render_masks() -> None:
    order, offsets, tiles = np.arange(1), np.arange(2), np.zeros((1, 3), np.int64)
    palettes = [np.zeros(3, np.uint8)]
    CPU.mask_frames(_one_mask(), order, offsets, tiles, (8, 8), merge.KEEP_OVERLAPS, palettes)


def render_targets(dtype: str) -> None:
    sides, rois, matches = np.full(1, 8), np.array([[0, 0, 4, 4]], np.float32), np.arange(1)
    targets = CPU.span_targets(
        _one_mask(), sides, sides, rois, matches,
        mask_size=(4, 4), sample_ratio=2, aligned=False, dtype=dtype,
    )  # fmt: skip
    CPU.chunk_frames(targets, 1, lambda _: [])
    CPU.encode_boxes(
        np.ones((1, 1), np.bool_), matches[None], rois[None], rois[None], (0.0,) * 4 + (1.0,) * 4
    )


def _one_mask() -> Spans:
    return Spans(np.array([[0, 0, 1]], np.uint16), np.arange(1), np.arange(1, 2))
