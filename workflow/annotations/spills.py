"""Hand annotations from the task that indexes them to the tasks that render their images.

An indexing task writes them to a spill file, by image. One image's annotations in one spill file
are an extent: a record of numbers for each, then their texts, then the image's metadata from a
whole word on, then a word that brings the sum of the extent's 64-bit words to zero. An image with
metadata has an extent even without annotations. The driver learns only where the extents are.
"""

from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.columns import Columns
from workflow.annotations.table import Annotations, AnnotationTable, ImageFields
from workflow.formats.documents import Attachment
from workflow.formats.texts import Texts
from workflow.io.files import InputFile
from workflow.io.scratch import Scratch
from workflow.io.threads import mapping
from workflow.kernels.ragged import copy_bytes, offsets_of, stable_order, take_ranges
from workflow.problems import Kind
from workflow.schema import Level, input_columns

_TEXTS = ("ids", "pieces", "keypoints", "attributes", "remarks")
_WORD = 8
_LOCAL_GAP, _REMOTE_GAP = 16_384, 1 << 20  # bytes that are read sooner than asked for separately


class _Remark(msgspec.Struct, omit_defaults=True, gc=False):
    """What few annotations have. attachment: on the first in an extent that refers to it."""

    invalid: str = ""
    invalid_boxes: str = ""
    left_out: Kind | None = None
    noted: Kind | None = None
    attachment: tuple[bytes, str, list[int]] | None = None


_BY_ROW = _Remark.__struct_fields__[:-1]  # the names of an `AnnotationTable`'s dicts


def record_dtype() -> np.dtype:
    columns = input_columns(Level.OBJECT).items()
    return np.dtype(
        [(name, "<i4") for name in ("positions", "category", "attachment", "segment")]
        + [("z_order", "<f4"), ("boxes", "<f8", (4,)), ("text_sizes", "<u4", (len(_TEXTS),))]
        + [("is_box", "?")]
        + [(name, each.dtype, tuple(each.shape.values())) for name, each in columns]
    )


def pack(table: AnnotationTable, ranks: NDArray | None) -> tuple[NDArray[np.uint8], Columns]:
    """Make a spill file. ranks: (N,), where each image is going to be, if not in its row's order.

    Also returns its E extents: the image, file, count of annotations and size in bytes of each.
    """
    annotations = table.annotations
    images, files = annotations.image, annotations.file
    # Annotations without an image make an extent for each file.
    keys = np.where(images < 0, -1 - files, images if ranks is None else ranks[images])
    order = stable_order(keys).astype(np.int64)
    firsts = np.flatnonzero(np.diff(keys[order], prepend=keys.min(initial=0) - 1))
    counts = np.diff(firsts, append=len(order))
    extents = {"image": images[order[firsts]], "file": files[order[firsts]], "count": counts}
    described = np.zeros(0, np.int64)
    if len((metadata := table.metadata).images):
        extents, described = _with_images(extents, keys[order[firsts]], metadata, ranks)
        firsts = offsets_of(counts := extents["count"])[:-1]

    arrays: Columns = annotations.arrays() | {"remarks": _remarks(table, keys)}
    places = [arrays[name].places for name in _TEXTS]
    arrays["text_sizes"] = np.stack([each[:, 1] - each[:, 0] + 1 for each in places], axis=1)
    records = np.empty(len(order), record_dtype())
    for name in records.dtype.names or ():
        records[name] = arrays[name]
    text_sizes = arrays["text_sizes"].take(order, axis=0)

    sizes, text_places = _lay_out(counts, text_sizes, records.itemsize)
    metadata_places, metadata_sizes = sizes[described] - _WORD, np.diff(metadata.texts.offsets)
    sizes[described] += -(-metadata_sizes // _WORD) * _WORD
    starts = offsets_of(sizes)
    content = np.zeros(starts[-1], np.uint8)  # and so with each text's SEPARATOR
    metadata_places += starts[described]
    source = metadata.texts
    copy_bytes(source.content, source.offsets[:-1], metadata_sizes, content, metadata_places)
    own_starts, width = np.repeat(starts[:-1], counts), records.itemsize
    record_places = own_starts + (np.arange(len(order)) - np.repeat(firsts, counts)) * width
    copy_bytes(records, order * width, np.full(len(order), width), content, record_places)
    for n, name in enumerate(_TEXTS):
        if (own_sizes := text_sizes[:, n] - 1).any():
            targets = own_starts + text_places[:, n]
            copy_bytes(arrays[name].content, places[n][order, 0], own_sizes, content, targets)
    words = content.view("<u8")
    words[starts[1:] // _WORD - 1] = -np.add.reduceat(words, starts[:-1] // _WORD)
    return content, extents | {"count": counts.astype(np.int32), "size": sizes}


def _with_images(
    extents: Columns, keys: NDArray, metadata: ImageFields, ranks: NDArray | None
) -> tuple[Columns, NDArray[np.int64]]:
    """Add an extent for each of the K images that has none. keys: (E,), rising, of the extents.

    Also returns the extent of each of those images: (K,).
    """
    own_keys = metadata.images if ranks is None else ranks[metadata.images]
    _, firsts, rows = np.unique(np.append(keys, own_keys), return_index=True, return_inverse=True)
    added = {"image": metadata.images, "file": metadata.files, "count": np.zeros_like(own_keys)}
    joined = {name: np.append(extents[name], added[name])[firsts] for name in extents}
    return joined, rows[len(keys) :]


@dataclass(frozen=True)
class Spills:
    """S spill files, as if end to end. starts: (S + 1,), in bytes.

    categories: for each, the job's category for each of its own.
    """

    scratch: Scratch
    keys: list[str]
    starts: NDArray[np.int64]
    categories: list[NDArray[np.int32]]

    def holding(self, places: NDArray[np.int64]) -> Self:
        """Only those in which these places (E,) are. Each keeps its start."""
        is_used = np.zeros(len(self.keys), np.bool_)
        is_used[self._at(places)] = True
        used = np.flatnonzero(is_used).tolist()
        keys, categories = [self.keys[k] for k in used], [self.categories[k] for k in used]
        return type(self)(self.scratch, keys, self.starts[[*used, -1]], categories)

    def unpack(self, extents: Columns, files: list[InputFile]) -> AnnotationTable:
        """The annotations of E extents, in their order.

        extents: each one's start, stop and count; and the image and file to give its annotations.
        """
        counts, dtype = extents["count"].astype(np.int64), record_dtype()
        spills = self._at(extents["start"])
        content, starts = self._read(spills, extents["start"], extents["stop"])
        records = take_ranges(content, starts, starts + counts * dtype.itemsize)[0].view(dtype)
        arrays: Columns = {name: records[name].copy() for name in dtype.names or ()}
        text_sizes = arrays.pop("text_sizes").astype(np.int64)
        sizes, places = _lay_out(counts, text_sizes, dtype.itemsize)
        spare = extents["stop"] - extents["start"] - sizes
        is_wrong = np.repeat(spare < 0, counts)
        owners = np.repeat(np.arange(len(counts)), counts)
        if (is_wrong := is_wrong | ~text_sizes.all(axis=1)).any():
            raise self.scratch.damaged(self.keys[spills[owners[is_wrong.argmax()]]])
        places += starts[owners, None]
        for n, name in enumerate(_TEXTS):
            arrays[name] = Texts.empty(len(places))
            if text_sizes[:, n].max(initial=0) > 1:
                stops = places[:, n] + text_sizes[:, n]
                arrays[name] = Texts(*take_ranges(content, places[:, n], stops))
        described = np.flatnonzero(spare > 0)
        ends = (starts + sizes - _WORD)[described]
        padded = take_ranges(content, ends, ends + spare[described])[0].tobytes()
        texts = Texts.join(list(filter(None, padded.split(b"\0"))))
        metadata = ImageFields(extents["image"][described], extents["file"][described], texts)

        firsts = offsets_of([len(each) for each in self.categories])[spills[owners]]
        rows = np.concatenate([*self.categories, np.full(1, -1, np.int32)])
        arrays["category"] = rows[np.where(arrays["category"] < 0, -1, firsts + arrays["category"])]
        arrays["image"], arrays["file"] = extents["image"][owners], extents["file"][owners]
        remarks = arrays.pop("remarks")
        table = AnnotationTable(Annotations.from_arrays(arrays), [], {}, {}, {}, {}, metadata)
        return _with_remarks(table, remarks, owners, files)

    def _at(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.starts, places, "right") - 1

    def _read(
        self, spills: NDArray[np.int64], starts: NDArray[np.int64], stops: NDArray[np.int64]
    ) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """Read E extents, neighbours in one request. Returns the bytes, and each one's start."""
        order = np.argsort(starts)
        spills, starts, stops = spills[order], starts[order], stops[order]
        is_first = np.diff(spills, prepend=-1) > 0
        is_first[1:] |= starts[1:] - stops[:-1] > (
            _REMOTE_GAP if self.scratch.is_remote else _LOCAL_GAP
        )
        firsts = np.flatnonzero(is_first)
        sizes = stops[np.roll(is_first, -1)] - starts[firsts]
        offsets = offsets_of(sizes)
        content = np.empty(offsets[-1], np.uint8)

        def read(spill: int, start: int, size: int, at: int) -> None:
            key = self.keys[spill]
            part = self.scratch.read_range(key, start - self.starts.item(spill), size)
            if not is_intact(part):
                raise self.scratch.damaged(key)
            content.data[at : at + size] = part

        requests = np.stack([spills[firsts], starts[firsts], sizes, offsets[:-1]], axis=1).tolist()
        with mapping(self.scratch.is_remote) as each:
            list(each(lambda request: read(*request), requests))
        places = np.empty_like(starts)
        places[order] = starts + (offsets[:-1] - starts[firsts])[np.cumsum(is_first) - 1]
        return content, places


def is_intact(extents: bytes) -> bool:
    return not np.frombuffer(extents, "<u8").sum()


def _lay_out(
    counts: NDArray[np.int64], text_sizes: NDArray[np.int64], width: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each extent's size (E,), and where each text starts in its extent (A, texts).

    counts: (E,). text_sizes: (A, texts). width: of a record.
    """
    offsets = offsets_of(text_sizes.ravel())
    bounds = offsets[offsets_of(counts) * len(_TEXTS)]
    sizes = (counts * width + np.diff(bounds) + 2 * _WORD - 1) // _WORD * _WORD
    shifts = np.repeat(counts * width - bounds[:-1], counts)
    return sizes, offsets[:-1].reshape(text_sizes.shape) + shifts[:, None]


def _remarks(table: AnnotationTable, extents: NDArray) -> Texts:
    """extents: (A,), equal for the annotations of one."""
    remarks: dict[int, _Remark] = {}
    for name in _BY_ROW:
        for row, value in getattr(table, name).items():
            setattr(remarks.setdefault(row, _Remark()), name, value)
    numbers = table.annotations.attachment
    rows = np.flatnonzero(numbers >= 0)
    pairs = extents[rows].astype(np.int64) << 32 | numbers[rows]
    for row in rows[np.unique(pairs, return_index=True)[1]].tolist():
        each = table.attachments[numbers[row]]
        path = each.file.path.encode(errors="surrogatepass")
        attachment = path, each.sha256, list(each.segments)
        remarks.setdefault(row, _Remark()).attachment = attachment
    rows = np.array(sorted(remarks), np.int64)
    choice = np.zeros(len(numbers), np.int64)
    choice[rows] = np.arange(1, len(rows) + 1)
    return Texts.join([b"", *(msgspec.msgpack.encode(remarks[r]) for r in rows.tolist())])[choice]


def _with_remarks(
    table: AnnotationTable, remarks: Texts, extents: NDArray[np.int64], files: list[InputFile]
) -> AnnotationTable:
    """The inverse of `_remarks`. Attachments are numbered anew."""
    annotations, numbers = table.annotations, table.annotations.attachment
    rows = np.flatnonzero(numbers >= 0)
    _, firsts, numbers[rows] = np.unique(
        extents[rows] << 32 | numbers[rows], return_index=True, return_inverse=True
    )
    decode = msgspec.msgpack.Decoder(_Remark).decode
    remarked = np.flatnonzero(np.diff(remarks.offsets) > 1).tolist()
    found = {row: decode(remarks.text(row)) for row in remarked}
    for name in _BY_ROW:
        values = {row: getattr(each, name) for row, each in found.items()}
        getattr(table, name).update({row: value for row, value in values.items() if value})
    for row in rows[firsts].tolist():
        path, *rest = found[row].attachment  # type: ignore[misc]
        file = files[annotations.file[row]].sibling(path.decode(errors="surrogatepass"))
        table.attachments.append(Attachment(file, *rest))
    return table
