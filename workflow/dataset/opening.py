"""Open a store or a saved view, and find its images."""

from contextlib import suppress
from itertools import accumulate, chain, pairwise
from typing import Any, get_args

import numpy as np

from workflow.config import load_config
from workflow.dataset.dataset import Dataset, Tiles
from workflow.dataset.images.image_files import Exif, ImageFiles
from workflow.dataset.tiles.tile_views import TileView
from workflow.dataset.views import View
from workflow.errors import ConfigError, InputError
from workflow.io.cache import DEFAULT_CACHE_SIZE, DiskCache
from workflow.io.image_folder import ImageFolder
from workflow.io.locations import Location, Locations, absolute, as_list
from workflow.io.storage_options import options_for
from workflow.io.urls import shown
from workflow.store.layout import PIXELS
from workflow.store.reader import StoreReader
from workflow.store.saved_views import FoundStore, find_stores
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
    """Open a finished store or a saved view, at a path or an fsspec URL.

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
    stores, rows, tiling = find_stores(root, storage_options)
    folders = [found.manifest.job.image_folders(found.location) for found in stores]
    if images is not None:
        folders = _given_folders(root, folders, list(map(absolute, as_list(images))))
    disk = None if cache is None else DiskCache(absolute(cache), cache_size)

    def open_store(found: FoundStore, folders: list[str]) -> tuple[StoreReader, ImageFiles]:
        def folder_at(location: str) -> ImageFolder:
            shared = options_for(location, found.options, found.location, any_host=True)
            return ImageFolder(location, shared if image_options is None else image_options, disk)

        reader = StoreReader(*found, disk)
        settings = found.manifest.job.settings
        if images is None and PIXELS in reader.arrays:
            folders = []
        shown_as = (
            pixel_range or settings.get("images.pixel_range"),
            bands or settings.get("images.bands"),
        )
        return reader, ImageFiles(reader, list(map(folder_at, folders)), exif, *shown_as)

    view = View.of(list(map(open_store, stores, folders)), rows)
    if tiling:
        return Tiles(TileView(view, *tiling), shown(root))
    return Dataset(view, "" if rows is None else shown(root))


_open_dataset = open  # so that a call does not look like the built-in's


def as_dataset(store: Dataset | Location, **options: Any) -> Dataset:
    """A data set as it is, or the one at a location. options: for `open`; None if not given."""
    given = {name: value for name, value in options.items() if value is not None}
    if not isinstance(store, Dataset):
        return _open_dataset(store, **given)
    if given:
        raise ConfigError(
            f"{store.location} is open already, so {min(given)}= cannot apply to it. Give that to "
            "workflow.open, or give the store's path."
        )
    return store


def _setting(name: str, value: Any) -> Any:
    """Check an argument that stands for the `images` setting of its name."""
    if value is None:
        return None
    with suppress(TypeError, ValueError):  # Accept NumPy's numbers, such as percentiles.
        value = np.asarray(value).tolist()
    return getattr(load_config({f"images.{name}": value}).images, name)


def _given_folders(root: str, stored: list[list[str]], given: list[str]) -> list[list[str]]:
    """Share the folders of `images=` among the stores, in place of those that each remembers."""
    counts = [max(len(folders), 1) for folders in stored]
    if len(given) != sum(counts):
        raise InputError(
            f"{shown(root)}: its images were in {counted(sum(counts), 'folder')}, but images= "
            f"names {len(given)}. Give one for each of {list(chain(*stored))}, in that order."
        )
    return [given[start:stop] for start, stop in pairwise([0, *accumulate(counts)])]
