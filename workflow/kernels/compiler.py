"""How kernels are compiled and cached.

Numba's cache notices edits to a kernel's own file only, so compiled code never calls into another
module. `fastmath` stays off: a fused multiply-add changes pixels.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so reference counting (NRT) would only slow every call between them.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}

# Casts for use inside kernels. An index that is cast to u64 skips the test for counting from the
# end; other arithmetic stays in i64, because Numba makes a float of a signed plus an unsigned.
i64 = cast(Callable[[Any], int], np.int64)
u64 = cast(Callable[[Any], int], np.uint64)
f32 = cast(Callable[[Any], float], np.float32)
f64 = cast(Callable[[Any], float], np.float64)


def kernel(function: Function) -> Function:
    """Compile a loop that Python calls. It releases the GIL and is cached on disk."""
    return cast(Function, numba.njit(nogil=True, cache=True, **_OPTIONS)(function))


def scalar(function: Function) -> Function:
    """Mark plain Python that kernels of the same module call."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


class _FirstCompile(event.Listener):
    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self._seen = False

    def on_start(self, event: event.Event) -> None:
        if not self._seen and event.data["dispatcher"].py_func.__module__.startswith(__package__):
            self._seen = True
            self._notify()

    def on_end(self, event: event.Event) -> None:
        pass


@contextmanager
def on_first_compile(notify: Callable[[], None]) -> Iterator[None]:
    """Call `notify` once if this process has to compile a kernel that is not in the cache."""
    with event.install_listener("numba:compile", _FirstCompile(notify)):
        yield
