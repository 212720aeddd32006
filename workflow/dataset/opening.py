"""Open a store, and find its images."""

from contextlib import suppress
from typing import Any, get_args

import numpy as np

from workflow.config import load_config
from workflow.dataset.dataset import Dataset
from workflow.dataset.images.image_files import Exif, ImageFiles
from workflow.errors import ConfigError, InputError
from workflow.io.cache import DEFAULT_CACHE_SIZE, DiskCache
from workflow.io.image_folder import ImageFolder
from workflow.io.locations import Location, Locations, absolute, as_list
from workflow.io.storage_options import options_for
from workflow.io.urls import shown
from workflow.store.layout import PIXELS
from workflow.store.reader import StoreReader, read_manifest
from workflow.wording import counted


def open(
    store: Location,
    images: Locations | None = None,
    storage_options: dict[str, Any] | None = None,
    *,
    cache: Location | None = None,
    cache_size: float = DEFAULT_CACHE_SIZE,
    image_options: dict[str, Any] | None = None,
    exif: Exif = "ignore",
    pixel_range: tuple[float, float] | None = None,
    bands: tuple[int, int, int] | None = None,
) -> Dataset:
    """Open a finished store, at a path or an fsspec URL.

    images: the folder or URL of the images; by default the one that `run` was given, or the
        store's own pixels if it has them.
        Where that was several different folders, one for each of them.
    storage_options: for fsspec.
    cache: a local folder that keeps what is read from URLs, up to `cache_size` bytes.
    image_options: for fsspec, for the images. By default they are `storage_options`, unless
        the store is at another kind of URL.
    exif: whether to "apply" an orientation, or "ignore" it, where the declared size fits both ways.
    pixel_range: the values that are black and white in `Sample.image`, in place of the stored
        setting `images.pixel_range`.
    bands: those that are red, green and blue there, counted from 0, in place of `images.bands`.
    """
    if exif not in get_args(Exif):
        raise ConfigError(f'exif cannot be {exif!r}. Choose "ignore" or "apply".')
    pixel_range, bands = _setting("pixel_range", pixel_range), _setting("bands", bands)
    root = absolute(store)
    manifest = read_manifest(root, storage_options)
    folders = manifest.job.image_folders(root)
    if images is not None:
        given = as_list(images)
        if len(given) != max(len(folders), 1):
            raise InputError(
                f"{shown(root)}: its images were in "
                f"{counted(max(len(folders), 1), 'folder')}, but "
                f"images= names {len(given)}. Give one for each of {folders}, in that order."
            )
        folders = list(map(absolute, given))
    elif PIXELS in manifest.layout.arrays:
        folders = []
    disk = None if cache is None else DiskCache(absolute(cache), cache_size)

    def folder_at(location: str) -> ImageFolder:
        shared = options_for(location, storage_options, root, any_host=True)
        return ImageFolder(location, shared if image_options is None else image_options, disk)

    reader = StoreReader(root, storage_options, manifest, disk)
    pixel_range = pixel_range or manifest.job.settings.get("images.pixel_range")
    bands = bands or manifest.job.settings.get("images.bands")
    files = ImageFiles(reader, list(map(folder_at, folders)), exif, pixel_range, bands)
    return Dataset(reader, files)


def _setting(name: str, value: Any) -> Any:
    """Check an argument that stands for the `images` setting of its name."""
    if value is None:
        return None
    with suppress(TypeError, ValueError):  # Accept NumPy's numbers, such as percentiles.
        value = np.asarray(value).tolist()
    return getattr(load_config({f"images.{name}": value}).images, name)
