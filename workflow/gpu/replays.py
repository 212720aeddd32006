"""Record an operator's allocations and launches on tensors, and repeat them on others.

No call reads a value on the device, so what it does follows from its arguments' shapes, dtypes and
options. Repeating that skips their validation and conversion, which is most of a call's Python.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from workflow.gpu.cuda_kernels import CudaKernel
from workflow.gpu.pointers import Pointer
from workflow.gpu.tensors import TorchGpu


class _Launch(NamedTuple):
    """addresses: for each word that is one, its index, its tensor's number and an offset in that.

    ticket: the index of that word, or 0. expected: what `Faults.expect` is told for it.
    """

    kernel: str
    threads: int
    words: array
    addresses: list[tuple[int, int, int]]
    ticket: int
    expected: tuple


class Replay(NamedTuple):
    """A call. Its tensors are numbered: first the arguments, then the `allocations`.

    results: each one's tensor, and `as_strided`'s arguments unless it is all of that.
    """

    gpu: TorchGpu
    allocations: list[tuple[torch.Size, torch.dtype]]
    launches: list[_Launch]
    results: list[tuple[int, tuple | None]]

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        gpu, faults = self.gpu, self.gpu.faults
        faults.raise_any()
        for shape, dtype in self.allocations:
            tensors.append(torch.empty(shape, dtype=dtype, device=gpu.device))
        with gpu.on_device():
            for kernel, threads, words, addresses, ticket, expected in self.launches:
                words = words[:]
                for word, number, offset in addresses:
                    words[word] = tensors[number].data_ptr() + offset
                if ticket:
                    faults.expect(*expected)
                    words[ticket] = faults.launch.ticket
                gpu.start(kernel, threads, words.tobytes())
        results = [tensors[n].as_strided(*view) if view else tensors[n] for n, view in self.results]
        return tuple(results) if len(results) > 1 else results[0]


class Recorder(TorchGpu):
    """A GPU for one call on `arguments`, which notes what the call does."""

    def __init__(self, gpu: TorchGpu, arguments: Sequence[torch.Tensor]) -> None:
        super().__init__(gpu.loaded)
        self.checked, self._gpu, self._arguments = gpu.checked, gpu, len(arguments)
        self._tensors = tensors = list(arguments)
        self._launches: list[_Launch] = []
        self._is_whole = True

        # As a method it would make a cycle, which would hold the tensors until a collection.
        def empty(*shape_and_dtype: Any) -> Any:
            pointer: Any = gpu.empty(*shape_and_dtype)
            tensors.append(pointer.owner)
            return pointer

        self.empty = self.xp.empty = empty  # type: ignore[assignment, method-assign]

    def launch(self, kernel: CudaKernel, threads: int, *arguments: Any) -> None:
        super().launch(kernel, threads, *arguments)
        if not threads:
            return
        addresses, ticket = [], 0
        for word, value in zip(kernel.first_words, arguments, strict=True):
            if value is self.faults.pointer:
                ticket = word + 2  # after the address and the length
            elif isinstance(value, Pointer) and value.owner is not None:
                if (number := self._number_of(value)) is None:
                    self._is_whole = False
                    return
                addresses.append((word, number, value.address - self._tensors[number].data_ptr()))
            elif not isinstance(value, Pointer | int | float):
                self._is_whole = False
                return
        name, words = kernel.pack(self.address, threads, *arguments)
        expected = self.faults.last_expected() if ticket else ()
        self._launches.append(
            _Launch(name, threads, array("q", words), addresses, ticket, expected)
        )

    def replay(self, outcome: Any) -> Replay | None:
        """The call that gave `outcome`; or None, unless kernels did all of its work.

        They did not if one took a tensor that torch made, or none took one of the arguments.
        """
        used = {number for launch in self._launches for _, number, _ in launch.addresses}
        made = {self._tensors[n].data_ptr(): n for n in range(self._arguments, len(self._tensors))}
        results = []
        for result in outcome if isinstance(outcome, tuple) else [outcome]:
            if not result.numel() or (n := made.get(result.untyped_storage().data_ptr())) is None:
                return None
            view = result.shape, result.stride(), result.storage_offset()
            results.append((n, None if result is self._tensors[n] else view))
        if not (self._is_whole and used >= set(range(self._arguments))):
            return None
        allocations = [(each.shape, each.dtype) for each in self._tensors[self._arguments :]]
        return Replay(self._gpu, allocations, self._launches, results)

    def _number_of(self, pointer: Pointer) -> int | None:
        """A tensor that was given twice always has the first number, so the second is unused."""
        owner = pointer.owner.owner if isinstance(pointer.owner, Pointer) else pointer.owner
        return next((n for n, tensor in enumerate(self._tensors) if tensor is owner), None)
