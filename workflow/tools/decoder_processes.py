"""Decode images in child processes, to capture the decoders' warnings for each file.

libjpeg, libpng and OpenCV print their warnings to stderr, which all threads of a process share.
A child decodes one file at a time, so what it prints is about that file.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import LifoQueue
from typing import Any, NamedTuple, cast

from workflow.errors import ImageError, WorkflowError
from workflow.images import decoding, depth
from workflow.images.image_reader import ImageReader
from workflow.images.pixels import Bands, PixelRange, Undecodable
from workflow.images.tiffs import Tiff
from workflow.io.image_folder import QUARTER_TURNS

# The child imports neither the caller's main module, as multiprocessing's would, nor Dask.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m.serve()"
_OPENCV_PREFIX = re.compile(r"^\[ ?[A-Z]+:[^]]*\] (global )?(\S+:\d+ \S+ )?")
_MAX_PRINTED = 1000


class Inspection(NamedTuple):
    """What decoding one file showed.

    failure: why it cannot be decoded, or a message of why it cannot be shown, or None.
    size: its height and width as stored.
    is_turned: it has the declared size only once it is oriented.
    """

    failure: Undecodable | str | None
    size: tuple[int, ...] = ()
    is_turned: bool = False
    spread: depth.ValueRange | None = None
    warnings: str = ""


@contextmanager
def decoder_pool(processes: int) -> Iterator[Callable[..., Inspection]]:
    """Yield a thread-safe function that runs `_inspect` in a child."""
    # None is a child yet to be started: on first use, or after a file has crashed it.
    idle: LifoQueue[Any] = LifoQueue()
    for _ in range(processes):
        idle.put(None)

    def inspect(*arguments: Any) -> Inspection:
        child = idle.get()
        try:
            child = child or _start()
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                pickle.dump(arguments, child.stdin)
                child.stdin.flush()
                return pickle.load(child.stdout)
            _stop(child)
            child = None
            return Inspection(Undecodable("the decoder crashed or ran out of memory"))
        finally:
            idle.put(child)

    try:
        yield inspect
    finally:
        for child in filter(None, idle.queue):
            _stop(child)


def _start() -> Any:
    """Start a child, and wait until it has imported the decoders."""
    command = [sys.executable, "-c", _PROGRAM, *sys.path]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    if not (child.stdout and child.stdout.read(1)):
        _stop(child)
        raise WorkflowError("The image decoders did not start. Reinstall mask-workflow.")
    return child


def _stop(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), child:
        child.kill()


def serve() -> None:
    """The child's loop: answer each request on stdin, until it is closed."""
    import simplejpeg  # noqa: F401 - so that a missing library is not blamed on a file
    import tifffile  # noqa: F401

    from workflow.kernels.image.opencv import cv2

    cv2.setNumThreads(1)
    requests = os.fdopen(0, "rb")
    with os.fdopen(os.dup(1), "wb") as answers, tempfile.TemporaryFile(buffering=0) as printed:
        for stream in (1, 2):
            os.dup2(printed.fileno(), stream)
        answers.write(b".")
        answers.flush()
        while requests.peek(1):
            found = _inspect(*pickle.load(requests))
            printed.seek(0)
            lines = printed.read(_MAX_PRINTED).decode(errors="replace").splitlines()
            printed.seek(0)
            printed.truncate()
            warnings = dict.fromkeys(_OPENCV_PREFIX.sub("", line).strip() for line in lines)
            pickle.dump(found._replace(warnings="; ".join(filter(None, warnings))), answers)
            answers.flush()


def _inspect(
    content: bytes | ImageReader,
    declared: tuple[int, int],
    bands: Bands | None,
    given: PixelRange | None,
) -> Inspection:
    """content: a file's bytes, or the reader of a large TIFF, which is decoded in pieces."""
    try:
        if isinstance(content, ImageReader):
            return _inspect_tiff(content, bands, given)
        pixels = decoding.decode(content, False, every_band=bands is not None)
        size, spread = pixels.values.shape[:2], depth.measure(pixels.showing(bands), given)
        del pixels
        is_turned = size != declared and decoding.decode(content, True).values.shape[:2] == declared
    except Undecodable as error:
        return Inspection(error)
    except ImageError as error:
        return Inspection(str(error))
    except IndexError as error:
        return Inspection(f"{error}. Choose others.")
    return Inspection(None, size, is_turned, spread)


def _inspect_tiff(image: ImageReader, bands: Bands | None, given: PixelRange | None) -> Inspection:
    tiff = cast(Tiff, image.tiff())
    is_turned = tiff.orientation in QUARTER_TURNS and tiff.size[::-1] == image.size != tiff.size
    if is_turned or tiff.size == image.size:
        for _ in image.pieces():
            pass
    return Inspection(
        None, tiff.size, is_turned, depth.measure(image.sample().showing(bands), given)
    )
