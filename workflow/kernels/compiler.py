"""How kernels are compiled and cached.

Numba's cache notices edits to a kernel's own file only, so compiled code never calls into another
module. `fastmath` stays off: a fused multiply-add changes pixels.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import locket
import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic, overload, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_LOCK_TIMEOUT_SECONDS = 60
# Most kernels allocate nothing, so reference counting (NRT) would only slow calls between them.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_CACHE_FOLDERS: set[str] = set()

if hasattr(os, "register_at_fork"):  # A child could never finish another thread's compilation.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )

# Casts for use inside kernels. An index that is cast to u64 skips the test for a negative
# index; other arithmetic stays in i64, because Numba makes a float of a signed plus an unsigned.
i32 = cast(Callable[[Any], int], np.int32)
i64 = cast(Callable[[Any], int], np.int64)
u32 = cast(Callable[[Any], int], np.uint32)
u64 = cast(Callable[[Any], int], np.uint64)
f32 = cast(Callable[[Any], float], np.float32)
f64 = cast(Callable[[Any], float], np.float64)


# Of the intrinsics, the CUDA translator knows only leading_zeros, bits_of and float_of.
leading_zeros = cast(Callable[[Any], int], numbers.leading_zeros)
trailing_zeros = cast(Callable[[Any], int], numbers.trailing_zeros)


@intrinsic
def bits_of(context: Any, value: Any) -> Any:
    """Reinterpret a float32's bits as an int32."""
    return numba.int32(numba.float32), _reinterpret


@intrinsic
def float_of(context: Any, bits: Any) -> Any:
    """The inverse of `bits_of`."""
    return numba.float32(numba.int32), _reinterpret


@intrinsic
def word_at(context: Any, array: Any, index: Any) -> Any:
    """Load the eight bytes at any `index` of a contiguous uint8 array as a little-endian int64."""

    def load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(array)(context, builder, arguments[0]).data
        word = context.get_value_type(numba.int64).as_pointer()
        return builder.load(builder.bitcast(builder.gep(start, [arguments[1]]), word), align=1)

    return numba.int64(array, numba.int64), load


@intrinsic
def high_product(context: Any, first: Any, second: Any) -> Any:
    """The upper 64 bits of the product of two uint64."""

    def multiply(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = type(arguments[0].type)(128)
        product = builder.mul(*(builder.zext(each, wide) for each in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), arguments[0].type)

    return numba.uint64(numba.uint64, numba.uint64), multiply


def _reinterpret(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


def kernel(function: Function, allocates: bool = False) -> Function:
    """Compile a loop that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS | {"_nrt": allocates})(function)
    with suppress(RuntimeError):  # There is no folder to write to, so each process compiles.
        dispatcher._cache = _ForgivingCache(function)
        _CACHE_FOLDERS.add(dispatcher.stats.cache_path)
        lock = f"{dispatcher.stats.cache_path}/{function.__module__}.{function.__name__}.lock"
        dispatcher.compile = partial(_compile_under_lock, dispatcher.compile, lock)
    return cast(Function, dispatcher)


def allocating_kernel(function: Function) -> Function:
    """Compile a kernel that may allocate arrays, for one image's work in one call from Python."""
    return kernel(function, allocates=True)


def is_uncompiled(kernel: Any) -> bool:
    """Whether a kernel has a cache on disk, with no code for its present source."""
    cache = kernel._cache
    if kernel.overloads or not isinstance(cache, _ForgivingCache):
        return False
    return not cache._or_delete(cache._cache_file._load_index)


def count_compiled(since: float) -> int:
    """How many kernels any process has put in the cache since this `time.time()`."""
    with suppress(OSError):
        indexes = [file for folder in list(_CACHE_FOLDERS) for file in Path(folder).glob("*.nbi")]
        return sum(file.stat().st_mtime >= since for file in indexes)
    return 0


class _ForgivingCache(FunctionCache):
    """Numba's cache, except that a full disk or a damaged file only costs a compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own first imports all that compiling needs, which takes a fifth of a second.
        return self._or_delete(self._load_overload, signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        self._or_delete(super().save_overload, signature, compiled)

    def _or_delete(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call `method`. If it fails, delete this kernel's files and return None."""
        try:
            return method(*arguments)
        except Exception:  # Unpickling a damaged file may raise anything.
            # The index is saved first, so it may now name a file that holds other code.
            with suppress(OSError):
                for file in Path(self.cache_path).glob(f"{self._impl.filename_base}.*"):
                    file.unlink(missing_ok=True)


def _compile_under_lock(compile_or_load: Callable[[Any], Any], lock: str, signature: Any) -> Any:
    """Hold a file lock, so that one process compiles and the others load its result."""
    with global_compiler_lock, ExitStack() as held:
        prepare_numba()
        with suppress(OSError, locket.LockError):
            held.enter_context(locket.lock_file(lock, timeout=_LOCK_TIMEOUT_SECONDS))
        return compile_or_load(signature)


def scalar(function: Function) -> Function:
    """Inline a function into the kernels of its module. CUDA kernels may call the public ones."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def by_precision(single: Function, double: Function) -> Function:
    """Make a scalar function that calls `single` for a float32 and `double` for a float64."""

    def either(value: float) -> float:
        raise NotImplementedError("only compiled code can call this")

    forms = either.forms = {numba.float32: single, numba.float64: double}  # type: ignore[attr-defined]
    overload(either, jit_options={"forceinline": True, **_OPTIONS}, strict=False)(
        lambda value: forms[value]
    )
    return cast(Function, either)


def prepare_numba() -> None:
    """Start Numba's runtime, which cached kernels link to. A kernel's first call does so too."""
    with global_compiler_lock:
        rtsys.initialize(cpu_target.target_context)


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


def on_first_compile(notify: Callable[[], None]) -> AbstractContextManager:
    """Call `notify` once if this process has to compile a kernel that is not in the cache."""
    return event.install_listener("numba:compile", _FirstCompile(notify))
