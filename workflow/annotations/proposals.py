"""Read region proposals: a COCO results file, or Detectron2's arrays saved as .npz."""

import hashlib
import posixpath
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import IO, Self, TypeGuard

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.annotations.table import ImageTable
from workflow.config import Objects
from workflow.errors import InputError
from workflow.formats.source import Source
from workflow.ids import Id, Positions
from workflow.io.compression import require_usual_expansion
from workflow.io.files import InputFile
from workflow.kernels.boxes.regression import count_outside
from workflow.kernels.ragged import kept_offsets, offsets_of, owners_of, take_lists

_ZIP, _PICKLE = b"PK", b"\x80"
_CORNERS, _CORNER_AND_SIZE = 0, 1  # Detectron2's BoxMode.XYXY_ABS and XYWH_ABS
_NPZ_LAYOUT = (
    "Save them with numpy.savez(path, ids=ids, counts=[len(b) for b in boxes], "
    "boxes=numpy.concatenate(boxes))."
)


class _Result(msgspec.Struct, gc=False):
    image_id: Id
    bbox: tuple[float | None, float | None, float | None, float | None]


@dataclass(frozen=True)
class _Groups:
    """boxes: float32 (T, 4), corners, in G groups by `offsets` (G + 1,), each of one image's id."""

    ids: list[Id]
    offsets: NDArray[np.int64]
    boxes: NDArray[np.float32]


@dataclass(frozen=True)
class Proposals:
    """The file's groups of boxes, and which of them belong to each of the annotations' N images.

    boxes: float32 (T, 4), corners. box_offsets: (G + 1,), by group.
    groups: int64, image by image. group_offsets: (N + 1,). skipped: boxes that were left out.
    """

    name: str
    digest: str
    boxes: NDArray[np.float32]
    box_offsets: NDArray[np.int64]
    groups: NDArray[np.int64]
    group_offsets: NDArray[np.int64]
    skipped: int

    @classmethod
    def read(cls, file: InputFile, images: ImageTable, settings: Objects) -> Self:
        path, (digest, read) = file.name, _read_file(file)
        usable = _without_invalid_boxes(path, read, settings)
        rows = Positions(list(images.ids))
        if len(rows) < len(images):
            raise InputError(
                f"{path}: proposals go by image id, but different images of the annotation files "
                "share ids. Run each file on its own."
            )
        image = np.fromiter(map(rows.__getitem__, usable.ids), np.int64)
        counts = np.diff(usable.offsets)
        known = image >= 0
        if not counts[known].any() or (settings.invalid == "stop" and not known.all()):
            example = f", such as {usable.ids[known.argmin()]!r}" if not known.all() else ""
            raise InputError(
                f"{path}: {counts[known].sum():,} proposals are for the annotations' images, and "
                f"{counts[~known].sum():,} for other image ids{example}. Give this data set's "
                'proposals; objects.invalid = "skip" leaves the others out.'
            )
        if settings.unusual == "stop" and usable.boxes.max() <= 1 < images.widths.min():
            raise InputError(
                f"{path}: no coordinate is over 1, so the proposals look normalised. Give them in "
                'pixels, or set objects.unusual = "allow".'
            )
        groups = np.flatnonzero(known & (counts > 0))
        return cls(
            posixpath.basename(file.path.partition("?")[0]),
            digest,
            usable.boxes,
            usable.offsets,
            groups[np.argsort(image[groups], kind="stable")],
            offsets_of(np.bincount(image[groups], minlength=len(images))),
            len(read.boxes) - int(counts[known].sum()),
        )

    def of(self, images: NDArray[np.int64]) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The boxes of some images (K,), and their offsets (K + 1,)."""
        groups, group_offsets = take_lists(self.groups, self.group_offsets, images)
        boxes, offsets = take_lists(self.boxes, self.box_offsets, groups)
        return boxes, offsets[group_offsets]

    def images_without(self, images: NDArray[np.int64]) -> int:
        return int(np.count_nonzero(np.diff(self.group_offsets)[images] == 0))


def _read_file(file: InputFile) -> tuple[str, _Groups]:
    file = file.rereadable() if file.is_local else file.holding(file.read())
    with file.open() as stream:
        start = stream.read(2)
        stream.seek(0)
        if start.startswith(_PICKLE) or file.name.lower().endswith((".pkl", ".pickle")):
            raise InputError(
                f"{file.name}: this is a pickle, which can run code, so it is not read. If you "
                f"trust it, load its ids and boxes yourself. {_NPZ_LAYOUT}"
            )
        if start == _ZIP:
            return _from_npz(file, stream)
    content = file.read()
    with ThreadPoolExecutor(1) as hasher:  # It runs beside the decoder, which holds the GIL.
        hashed = hasher.submit(hashlib.sha256, content.data)
        groups = _from_results(Source(file, file.unpacked(content)))
        return hashed.result().hexdigest(), groups


def _from_npz(file: InputFile, stream: IO[bytes]) -> tuple[str, _Groups]:
    def digest() -> str:
        with file.open() as again:
            return hashlib.file_digest(again, "sha256").hexdigest()  # type: ignore[call-overload]

    try:
        with ThreadPoolExecutor(1) as hasher, np.load(stream, allow_pickle=False) as arrays:
            members = arrays.zip.infolist()
            require_usual_expansion(
                sum(each.compress_size for each in members), sum(each.file_size for each in members)
            )
            hashed = hasher.submit(digest)
            groups = _from_arrays(file.name, arrays)
            return hashed.result(), groups
    except (EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{file.name}: cannot be read: {error}. Give targets.proposals the path of a whole "
            "results file or .npz."
        ) from None


def _from_results(source: Source) -> _Groups:
    try:
        results = source.decode(list[_Result], strict=False)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{source.name}: not a COCO results file of boxes: {error}. Give a JSON list whose "
            "entries have an image_id and a bbox."
        ) from None
    numbers = chain.from_iterable(map(attrgetter("bbox"), results))
    boxes = np.fromiter(numbers, np.float64, 4 * len(results)).reshape(-1, 4)
    ids = np.fromiter(map(attrgetter("image_id"), results), object, len(results))
    return _by_runs_of_ids(ids, _as_corners(boxes, _CORNER_AND_SIZE))


def _from_arrays(path: str, arrays: np.lib.npyio.NpzFile) -> _Groups:
    def refuse(cause: str) -> InputError:
        return InputError(f"{path}: {cause}. {_NPZ_LAYOUT}")

    ids_name = "indexes" if "indexes" in arrays else "ids"  # its name in older Detectron files
    if ids_name not in arrays or "boxes" not in arrays:
        raise refuse(f"it needs arrays named ids and boxes, but has {list(arrays)}")
    try:
        ids, boxes = arrays[ids_name], arrays["boxes"]
        counts, mode = arrays.get("counts"), arrays.get("bbox_mode", np.array(_CORNERS))
    except ValueError:
        raise refuse("it holds Python objects, which would have to be unpickled") from None
    if mode.size != 1 or mode.item() not in (_CORNERS, _CORNER_AND_SIZE):
        raise refuse(f"its bbox_mode is {mode}, not 0 (x1 y1 x2 y2) or 1 (x y width height)")
    if ids.dtype.kind == "S":
        ids = np.strings.decode(ids, errors="replace")
    if ids.ndim == 1 and boxes.shape[-1:] == (4,) and boxes.dtype.kind in "fiu":
        corners = _as_corners(boxes.reshape(-1, 4), mode.item())
        if boxes.ndim == 3 and len(boxes) == len(ids):
            offsets = np.arange(len(ids) + 1) * boxes.shape[1]
            if counts is None:
                return _Groups(ids.tolist(), offsets, corners)
            if _are_counts(counts, ids) and counts.max(initial=0) <= boxes.shape[1]:
                used = (np.arange(boxes.shape[1]) < counts[:, None]).ravel()
                return _Groups(ids.tolist(), offsets_of(counts), corners[used])
        elif boxes.ndim == 2 and counts is None and len(boxes) == len(ids):
            return _by_runs_of_ids(ids, corners)
        elif boxes.ndim == 2 and _are_counts(counts, ids) and counts.sum() == len(boxes):
            return _Groups(ids.tolist(), offsets_of(counts), corners)
    raise refuse(f"its ids {ids.shape} and boxes {boxes.shape}, with any counts, do not fit")


def _are_counts(counts: NDArray | None, ids: NDArray) -> TypeGuard[NDArray]:
    if counts is None or counts.shape != ids.shape or counts.dtype.kind not in "iu":
        return False
    return bool(counts.min(initial=0) >= 0)


def _as_corners(boxes: NDArray, mode: int) -> NDArray[np.float32]:
    with np.errstate(over="ignore", invalid="ignore"):
        if mode == _CORNER_AND_SIZE:
            boxes = boxes.astype(np.result_type(boxes, np.float32), copy=False)
            boxes[:, 2:] += boxes[:, :2]
        return np.ascontiguousarray(boxes, np.float32)


def _by_runs_of_ids(ids: NDArray, boxes: NDArray[np.float32]) -> _Groups:
    """ids: (T,), each box's image."""
    starts = np.flatnonzero(np.append(len(ids) > 0, ids[1:] != ids[:-1]))
    return _Groups(ids[starts].tolist(), np.append(starts, len(ids)), boxes)


def _without_invalid_boxes(path: str, read: _Groups, settings: Objects) -> _Groups:
    if not count_outside(read.boxes.ravel(), float(limits.MAX_COORDINATE)):
        return read
    valid = np.abs(read.boxes).max(axis=1) <= limits.MAX_COORDINATE
    if settings.invalid == "stop":
        row = valid.argmin()
        raise InputError(
            f"{path}: proposal {row}, of image {read.ids[owners_of(read.offsets)[row]]!r}, has a "
            f"coordinate that is not a number within ±{limits.MAX_COORDINATE:,}. Correct it, or "
            'set objects.invalid = "skip".'
        )
    return _Groups(read.ids, kept_offsets(read.offsets, valid), read.boxes[valid])
