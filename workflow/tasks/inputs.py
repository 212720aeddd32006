"""The input that a user names: its files, its images' folders and its subset."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from workflow.annotations.file_lists import FileList
from workflow.annotations.index.digests import Digests
from workflow.annotations.index.finding_files import Tar, find_files
from workflow.annotations.index.large_files import Cutting
from workflow.annotations.index.sharing import Found, SharedInput, list_files
from workflow.annotations.index.workers import Workers
from workflow.annotations.reading import MergedInput, read_input
from workflow.annotations.subset import Subset, read_subset
from workflow.config import Config
from workflow.errors import InputError
from workflow.formats.contexts import Choices
from workflow.formats.registry import formats_named
from workflow.io.files import InputFile, Locator
from workflow.io.image_folder import ImageFolder
from workflow.io.locations import Location, Locations, absolute, as_list, is_url, normalised
from workflow.io.storage_options import Options
from workflow.io.urls import shown, without_credentials

CUTTING = Cutting()
_FORMAT_1 = Cutting(large=2**62)  # It identifies any file by one SHA-256.
_PROBED = 16


class Inputs:
    """size: of the annotations and proposals, in bytes. files: how many have been listed.

    annotations: an `InputFile` is a temporary COCO file.
    store: the absolute location of the output, if there is one.
    has_workers: they are running already, and so can list buckets and zips, which takes memory.
    """

    def __init__(
        self,
        annotations: Location | Sequence[Location | InputFile],
        images: Locations | None,
        subset: Subset | None,
        config: Config,
        storage_options: Options | None,
        store: str = "",
        has_workers: bool = False,
        format: str = "auto",
        split: str | None = None,
    ) -> None:
        several = [annotations] if isinstance(annotations, str | os.PathLike) else annotations
        arguments = [each if isinstance(each, InputFile) else os.fspath(each) for each in several]
        locations = [each for each in arguments if isinstance(each, str)]
        places, proposals = (
            _image_folders(as_list(images), len(arguments)),
            config.targets.proposals,
        )
        named = [store, *places, *locations, proposals, str(config.masks.labels)]
        self.locator = Locator(storage_options, next(filter(is_url, map(absolute, named)), ""))
        self.folders = {place: self._folder_at(place) for place in places}
        self._places, self._config = places, config
        formats_named(format)
        folders = [InputFile.at(p, self.locator.options_for(p, any_host=True)) for p in places]
        self._choices = [
            Choices(format, split, subset is not None, folder, config)
            for folder in islice(cycle(folders or [None]), len(arguments))
        ]
        self._found: list[Found] = []
        for argument, location in enumerate(arguments):
            if isinstance(location, InputFile):
                given = replace(location, argument=argument)
                self._choices[argument] = replace(self._choices[argument], format="coco")
            else:
                given = self.locator.file(location, argument)
            is_deferred = has_workers and not given.is_local
            self._found += [given] if is_deferred else find_files(given, self._choices[argument])
        self._subset = None if subset is None else read_subset(subset, self.locator)
        self._shared: SharedInput | None = None
        self.names = [shown(normalised(location)) for location in locations]
        self.files = sum(len(each) for each in self._found if isinstance(each, FileList))
        self.size = sum(map(_size, self._found))
        self.size += self.locator.file(proposals).measured().size if proposals else 0

    def local_paths(self) -> list[str]:
        """Some of the paths on this machine that workers would have to read."""
        files = [file for each in self._found for file in _ends(each)]
        probed = files[:: -(-len(files) // _PROBED) or 1] + files[-1:]
        return [path for file in probed if (path := file.local_path)]

    @property
    def is_held(self) -> bool:
        """Whether a file came through a pipe, and so is in this process."""
        return any(file.content is not None for each in self._found for file in _ends(each))

    def digests(self, workers: Workers) -> list[tuple[str, str]] | None:
        """`MergedInput.inputs` if the files' own bytes decide all; None if more is known to."""
        if self._subset or len(self.folders) > 1:
            return None
        shared = self._share(workers)
        if any(each.subset or each.is_paired for each in shared.files.contexts):
            return None
        digests = Digests(shared.files)
        digests.add(enumerate(shared.digests(workers)))
        return digests.inputs()

    def read(
        self, workers: Workers, collects_errors: bool = False, format_version: int = 2
    ) -> MergedInput:
        """format_version: of the store whose job the digests are for."""
        shared = self._share(workers)
        if format_version == 1 and shared.large:
            shared = SharedInput.of(shared.files, _FORMAT_1, workers)
        folders = [self.folders[place] for place in self._places]
        settings, subset = self._config.images, self._subset
        return read_input(
            shared, workers, self._folder_at, folders, subset, settings, collects_errors
        )

    def _folder_at(self, place: str) -> ImageFolder:
        return ImageFolder(place, self.locator.options_for(place, any_host=True))

    def _share(self, workers: Workers) -> SharedInput:
        if self._shared is None:
            files = list_files(self._found, self._choices, workers)
            self._shared = SharedInput.of(files, CUTTING, workers)
        return self._shared


def _size(found: Found) -> int:
    if isinstance(found, FileList):
        return int(found.sizes.sum())
    return found.file.size if isinstance(found, Tar) else 0


def _ends(found: Found) -> Iterator[InputFile]:
    if isinstance(found, FileList):
        yield from (found[0], found[-1])
    else:
        yield found.file if isinstance(found, Tar) else found


def _image_folders(given: list[str], arguments: int) -> list[str]:
    if len(given) not in (0, 1, arguments):
        raise InputError(
            f"There are {len(given)} folders of images for {arguments} annotation arguments. Give "
            "--images once, or once for each of them."
        )
    return list(map(_image_folder, given))


def _image_folder(folder: str) -> str:
    if shown(folder) != without_credentials(folder):  # The store would keep it.
        raise InputError(
            f"{shown(folder)}: this has either a port, or a password with a slash. Write a "
            "slash in a password as %2F, and an @ in a path as %40."
        )
    if is_url(absolute(folder)) or os.path.isdir(absolute(folder)):
        return normalised(folder)
    if (member := InputFile.at(folder)).is_local or not member.is_folder():
        raise InputError(f"{folder}: this is not a folder. Give the folder that holds the images.")
    return member.location
