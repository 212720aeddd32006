"""The file that `Dataset.save` writes: which stores a view is of, and which of their images."""

import os
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.errors import ConfigError, StoreError
from workflow.io.filesystems import file_system
from workflow.io.local import MISSING
from workflow.io.locations import Location, absolute, find_folder, relative_to
from workflow.io.staging import new_file, output_path
from workflow.io.storage_options import Options, options_for
from workflow.io.urls import shown, without_credentials
from workflow.store.manifest import UNDECODABLE, Manifest
from workflow.store.reader import read_manifest
from workflow.store.shard_reader import unreadable

_VERSION = 1
_MARK = "mask_workflow_view"
_JSON_NAME = re.compile(r"\.json($|\?|::)", re.IGNORECASE)
_WORD = np.dtype("<i8")


class _Store(msgspec.Struct):
    """relative: the path to it from the view's file, if both are local. job: its `Job.id`."""

    location: str
    relative: str | None
    job: str


class _Versioned(msgspec.Struct):
    version: int = msgspec.field(name=_MARK)


class _File(_Versioned, omit_defaults=True):
    """rows: from `pack_rows`. frames: from `pack_frames`, if it is of tiles."""

    images: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    stores: Annotated[list[_Store], msgspec.Meta(min_length=1)]
    rows: bytes
    frames: bytes | None = None
    min_visibility: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0


Tiling = tuple[NDArray[np.uint16], float]  # a `TileView`'s frames (N, 4) and min_visibility


class FoundStore(NamedTuple):
    """options: the user's `storage_options`, as far as they are for it."""

    location: str
    options: Options | None
    manifest: Manifest


def find_stores(
    location: str, options: Options | None = None
) -> tuple[list[FoundStore], NDArray[np.int64] | None, Tiling | None]:
    """The store at an absolute path or a URL, and None twice. Or, for a view that is saved there,
    its stores, the rows (N,) of its images among all of theirs, and any tiles.
    """
    if (content := saved_view_at(location, options)) is None:
        return [FoundStore(location, options, read_manifest(location, options))], None, None
    name = shown(location)
    damaged = StoreError(f"{name}: this saved view is damaged. Save it again.")
    try:
        if msgspec.json.decode(content, type=_Versioned).version > _VERSION:
            raise StoreError(f"{name}: a later release saved this view. Upgrade mask-workflow.")
        saved = msgspec.json.decode(content, type=_File)
        rows = unpack_rows(saved.rows, saved.images)
        frames = None if saved.frames is None else unpack_frames(saved.frames, saved.images)
    except (*UNDECODABLE, zlib.error, ValueError):
        raise damaged from None
    stores = [_find(store, location, options) for store in saved.stores]
    if ((rows < 0) | (rows >= sum(store.manifest.layout.images for store in stores))).any():
        raise damaged
    return stores, rows, None if frames is None else (frames, saved.min_visibility)


def saved_view_at(location: str, options: Options | None = None) -> bytes | None:
    """The file's content, or None if no view is saved there."""
    if not _JSON_NAME.search(location):
        return None
    system = file_system(location, options)
    try:
        with suppress(*MISSING):
            return content if _MARK.encode() in (content := system.read(system.root)) else None
    except OSError as error:
        raise unreadable(shown(location), error) from None
    return None


def save_view(
    output: Location, stores: Sequence[tuple[str, Manifest]], rows: NDArray[np.int64],
    tiling: Tiling | None, overwrite: bool,
) -> None:  # fmt: skip
    """stores: each with its location. rows: (N,), as `find_stores` gives them."""
    if not absolute(output).lower().endswith(".json"):
        raise ConfigError(
            f"{shown(os.fspath(output))}: a view is saved as JSON. Give a name that ends in .json."
        )
    listed = []
    for location, manifest in stores:
        path = output_path(output, location)
        relative = relative_to(str(path), location)
        listed.append(_Store(without_credentials(location), relative, manifest.job.id))
    saved = _File(_VERSION, len(rows), listed, pack_rows(rows))
    if tiling:
        saved.frames, saved.min_visibility = pack_frames(tiling[0]), tiling[1]
    content = msgspec.json.encode(saved)
    is_earlier_view = path.is_file() and saved_view_at(str(path)) is not None
    with new_file(path, overwrite or is_earlier_view) as file:
        file.write(msgspec.json.format(content) + b"\n")


def pack_rows(rows: NDArray[np.int64]) -> bytes:
    """Compress rows (N,) as their differences. Rising ones take about a bit each."""
    steps = np.diff(rows, prepend=0).astype(_WORD)
    return zlib.compress(steps.view(np.uint8).reshape(-1, _WORD.itemsize).T.tobytes())


def unpack_rows(packed: bytes, count: int) -> NDArray[np.int64]:
    """The inverse of `pack_rows`. Raises zlib.error or ValueError unless it holds `count` rows."""
    inflater = zlib.decompressobj()
    planes = np.frombuffer(inflater.decompress(packed, count * _WORD.itemsize + 1), np.uint8)
    if not inflater.eof:
        raise ValueError("The rows do not end.")
    return planes.reshape(_WORD.itemsize, count).T.copy().view(_WORD)[:, 0].cumsum()


def pack_frames(frames: NDArray[np.uint16]) -> bytes:
    """Compress tiles' corners (N, 4), each tile's as one word."""
    return pack_rows(frames.astype("<u2").view(_WORD)[:, 0])


def unpack_frames(packed: bytes, count: int) -> NDArray[np.uint16]:
    """The inverse of `pack_frames`. It raises as `unpack_rows` does."""
    frames = unpack_rows(packed, count).astype(_WORD, copy=False).view("<u2").reshape(count, 4)
    if (frames[:, 2:] <= frames[:, :2]).any():
        raise ValueError("A tile is empty.")
    return frames.astype(np.uint16, copy=False)


def _find(store: _Store, view: str, options: Options | None) -> FoundStore:
    # The store beside the view comes first, so that a copy of both does not use the original.
    location = find_folder("", view, store.relative) or store.location
    options = options_for(location, options, view)
    try:
        manifest = read_manifest(location, options)
    except StoreError as error:
        raise StoreError(f"{shown(view)} is a view of {error}") from None
    if manifest.job.id != store.job:
        raise StoreError(
            f"{shown(view)}: its store {shown(location)} was rebuilt from other input or with "
            "other settings, so the view could give other images. Make the view and save it again."
        )
    return FoundStore(location, options, manifest)
