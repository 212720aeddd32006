"""A batch's object masks as runs, which take kilobytes where bitmaps take megabytes."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from workflow.gpu.pointers import Pointer
from workflow.kernels.masks.spans import Spans
from workflow.kernels.ragged import take_ranges
from workflow.ops.arrays import Call

_INDEX, _SPAN = np.dtype(np.int64), np.dtype(np.uint16)


class MaskRuns:
    """Stands for masks (B, M, H, W), padded with zeros, as the mask operators' `gt_masks`.

    It moves as a tensor does, in one copy. `MaskRuns.of` and `DenseCollation` make it.
    """

    def __init__(self, words: Any, shape: tuple[int, int, int, int]) -> None:
        """words: an int64 array or tensor: the masks' offsets (B * M + 1,), then their spans."""
        self.words, self.shape = words, shape

    def __repr__(self) -> str:
        return f"<MaskRuns {self.shape} on {self.words.device}>"

    @classmethod
    def of(cls, samples: Sequence[Any], size: tuple[int, int] | None = None) -> Self:
        """All of the samples' objects. size: H and W; by default the largest of the samples'."""
        call = Call("MaskRuns.of")
        try:
            heights, widths = zip(*((s.height, s.width) for s in samples), strict=True)
            height, width = (max(heights), max(widths)) if size is None else size
        except (AttributeError, TypeError, ValueError):
            raise call.error(
                "give a list of one or more samples, and optionally a size (height, width)."
            ) from None
        height = call.integer("the height", height, max(heights))
        width = call.integer("the width", width, max(widths))
        spans = padded_spans(list(map(_edited_spans, samples)))
        table, offsets = take_ranges(spans.table, spans.start, spans.stop)
        # Of a power of two, batches have few lengths, and so calls on them can be replayed.
        words = np.zeros(1 << (len(offsets) + table.nbytes // 8).bit_length(), _INDEX)
        words[: len(offsets)] = offsets
        words[len(offsets) :].view(_SPAN)[: table.size] = table.ravel()
        return cls(words, (len(samples), len(spans) // len(samples), height, width))

    def to(self, device: Any, non_blocking: bool = False) -> Self:
        """The same masks on a torch device."""
        import torch

        words = torch.as_tensor(self.words).to(device=device, non_blocking=non_blocking)
        return type(self)(words, self.shape)

    def pin_memory(self) -> Self:
        """For torch's DataLoader."""
        return type(self)(self.to("cpu").words.pin_memory(), self.shape)

    def record_stream(self, stream: Any) -> None:
        """As a CUDA tensor's: keep the memory until that stream's present work is done."""
        self.words.record_stream(stream)

    def spans(self, words: Any, address: int | None) -> Spans:
        """View the B * M masks in `words`, which are on the host or else at a device's address."""
        count = self.shape[0] * self.shape[1]
        rows = (words.size - count - 1) * 4 // 3
        if address is None:
            table = np.ndarray((rows, 3), _SPAN, words, 8 * (count + 1))
            return Spans(table, words[:count], words[1 : count + 1])
        spans = Pointer(words, address + 8 * (count + 1), (rows, 3), _SPAN)
        start = Pointer(words, address, (count,), _INDEX)
        return Spans(spans, start, Pointer(words, address + 8, (count,), _INDEX))  # type: ignore[arg-type]


def padded_spans(parts: Sequence[Spans]) -> Spans:
    """Join images' masks, adding empty ones so that each has the most of any, and at least 1."""
    counts, spans = np.array(list(map(len, parts))), Spans.join(parts)
    is_real = (np.arange(counts.max(initial=1)) < counts[:, None]).ravel()
    start, stop = np.zeros((2, len(is_real)), np.int64)
    start[is_real], stop[is_real] = spans.start, spans.stop
    return Spans(spans.table, start, stop)


def _edited_spans(sample: Any) -> Spans:
    is_editable = "masks" in vars(sample)
    return sample.composition(shares_image=True).spans() if is_editable else sample.spans
