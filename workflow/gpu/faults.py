"""Report the invalid values that kernels find, without waiting for them.

A kernel that finds one writes a number to a word of pinned host memory, which the host can read
at any time. The number is the launch's ticket, plus twice the value's flat index, plus 0 or 1 for
which of two arguments has it.
"""

import atexit
import itertools
import os
import threading
import weakref
from array import array
from collections.abc import Callable
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from workflow.errors import DeviceError, InputError
from workflow.gpu.pointers import Pointer

# An argument's name and shape, then the remedy, which is formatted with the bound.
Check = tuple[str, tuple[int, ...], str, float]

_INDEX_BITS = 48
_TICKETS = 1 << 14  # They are reused after far more launches than a stream can hold.
_WATCHED: "weakref.WeakSet[Faults]" = weakref.WeakSet()


class _Launch(threading.local):
    ticket = 0


class Faults:
    """One GPU's invalid values.

    words: int64 (2,), pinned; the second is for `apart`.
    finish: waits for all of the GPU's streams.
    pointer, launch.ticket: a kernel's arguments, for the checks that this thread last expected.
    is_inherited: whether this process was forked from the one that opened the GPU.
    """

    is_inherited = False

    def __init__(self, words: NDArray[np.int64], finish: Callable[[], None]) -> None:
        word, self._spare = words[:1], words[1:]
        word[0] = 0
        self.pointer = Pointer(word, word.ctypes.data, word.shape, word.dtype)
        self.launch = _Launch()
        self._word, self._finish = word.data.cast("B").cast("q"), finish
        self._numbers = itertools.cycle(range(1, _TICKETS))
        self._expected: dict[int, tuple[str, tuple[Check, ...]]] = {}
        _WATCHED.add(self)

    def apart(self) -> "Faults":
        """Another, for the self-check's invalid values, of which other threads must not hear."""
        return Faults(self._spare, self._finish)

    def expect(self, operator: str, *checks: Check) -> None:
        """Say which one or two arguments this thread's next launch checks."""
        number = next(self._numbers)
        self._expected[number] = operator, checks
        self.launch.ticket = number << _INDEX_BITS

    def last_expected(self) -> tuple:
        """The arguments of this thread's last `expect`."""
        operator, checks = self._expected[self.launch.ticket >> _INDEX_BITS]
        return operator, *checks

    def take(self) -> int:
        """Wait for the GPU, so that no kernel writes the word again, and read and clear it."""
        self._finish()
        if fault := self._word[0]:  # Otherwise another thread's kernel may be about to write it.
            self._word[0] = 0
        return fault

    def raise_any(self, *, waits: bool = False) -> None:
        """Raise if a kernel has found an invalid value by now; with `waits`, once all have run."""
        if (waits or self._word[0]) and (fault := self.take()):
            number, place = divmod(fault, 1 << _INDEX_BITS)
            operator, checks = self._expected[number]
            argument, shape, remedy, bound = checks[place & 1]
            index = list(map(int, np.unravel_index(place >> 1, shape)))
            raise InputError(
                f"{operator}: {argument}{index} was invalid in an earlier call, which did not wait "
                f"for the GPU. {remedy.format(bound)}"
            )


@atexit.register
def synchronize() -> None:
    """Wait for the GPUs, and raise `InputError` if an operator was given an invalid value there.

    Operators do not wait, so otherwise a later call raises it, or Python prints it on exit.
    """
    for faults in list(_WATCHED):
        faults.raise_any(waits=True)


def refuse_forked_process() -> NoReturn:
    raise DeviceError(
        "CUDA cannot be used in a process that was forked after its parent used it. Use a Loader, "
        'or give the DataLoader num_workers=0 or multiprocessing_context="spawn".'
    )


def _disown() -> None:
    """Make a forked child's calls raise. It has no pinned memory, and would crash on reading it."""
    for faults in _WATCHED:
        faults.is_inherited, faults._finish = True, refuse_forked_process
        faults._word = memoryview(array("q", [1]))
    _WATCHED.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
