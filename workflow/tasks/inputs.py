"""Read a job's input, on the workers where they can reach it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from workflow.annotations.finding_files import find_files
from workflow.annotations.indexing import Indexed, index_files
from workflow.annotations.reading import GROUP_BYTES, Group, MergedInput, index_here, read_input
from workflow.annotations.subset import Subset, read_subset
from workflow.annotations.table import Batch
from workflow.config import Config
from workflow.errors import InputError
from workflow.io.files import InputFile, Locator
from workflow.io.image_folder import ImageFolder
from workflow.io.locations import Locations, absolute, as_list, is_url, normalised
from workflow.io.storage_options import Options
from workflow.io.urls import shown, without_credentials
from workflow.tasks.cluster.client import Cluster


class Inputs:
    """The input that the user named. size: of the annotations and proposals, in bytes.

    store: the absolute location of the output, if there is one.
    """

    def __init__(
        self,
        annotations: Locations,
        images: Locations | None,
        subset: Subset | None,
        config: Config,
        storage_options: Options | None,
        store: str = "",
    ) -> None:
        locations, proposals = as_list(annotations), config.targets.proposals
        places = _image_folders(as_list(images), len(locations))
        named = [store, *places, *locations, proposals, str(config.masks.labels)]
        self.locator = Locator(storage_options, next(filter(is_url, map(absolute, named)), ""))
        folders = {
            place: ImageFolder(place, self.locator.options_for(place, any_host=True))
            for place in places
        }
        self._folders = [folders[place] for place in places]
        self._files = find_files(map(self.locator.file, locations), has_subset=subset is not None)
        self._subset = None if subset is None else read_subset(subset, self.locator)
        self.size = sum(file.size for file in self._files)
        self.size += self.locator.file(proposals).measured().size if proposals else 0

    def read(self, get_cluster: Callable[[], Cluster], despite_errors: bool = False) -> MergedInput:
        def indexer(groups: list[Group]) -> Iterator[Indexed]:
            # A large file stays with the driver, which takes such files one at a time.
            small = {n: group for n, group in enumerate(groups) if group[0].size <= GROUP_BYTES}
            if len(small) < 2 or not _can_help(get_cluster(), [g[0] for g in small.values()]):
                yield from index_here(groups)
                return
            arriving = get_cluster().run(index_files, ((n, (g, True)) for n, g in small.items()))
            early: dict[int, Indexed] = {}
            for number, group in enumerate(groups):
                while number in small and number not in early:
                    early.update([next(arriving)])
                theirs = early.pop(number, None)
                # A worker that has joined since may not see the files, so the driver confirms.
                yield theirs if theirs and not theirs.errors else next(index_here([group]))

        return read_input(self._files, self._folders, self._subset, indexer, despite_errors)


def _can_help(cluster: Cluster, files: list[InputFile]) -> bool:
    """Whether the workers should index. That holds the GIL, so threads gain only on a server."""
    if cluster.is_this_process and all(file.is_local for file in files):
        return False
    return can_read(cluster, files)


def can_read(cluster: Cluster, files: list[InputFile]) -> bool:
    """Whether every worker sees the first and the last of the files as this process does."""
    probes = [files[0], files[-1]]
    due = _sizes(probes)
    try:
        return all(sizes == due for sizes in cluster.client.run(_sizes, probes).values())
    except Exception:  # A file system can fail in any way where it is unpickled.
        return False


def with_attachments_read(batch: Batch) -> Batch:
    """The batch with its attachments' bytes, for workers that cannot read the files."""
    read = {
        number: replace(each, file=each.file.holding(each.read()))
        for number, each in batch.attachments.items()
    }
    return replace(batch, attachments=read)


def _sizes(files: list[InputFile]) -> list[int | None]:
    return [file.measured().size if file.exists() else None for file in files]


def _image_folders(given: list[str], arguments: int) -> list[str]:
    if len(given) not in (0, 1, arguments):
        raise InputError(
            f"There are {len(given)} folders of images for {arguments} annotation arguments. Give "
            "--images once, or once for each of them."
        )
    for folder in given:
        if shown(folder) != without_credentials(folder):  # The store would keep it.
            raise InputError(
                f"{shown(folder)}: this has either a port, or a password with a slash. Write a "
                "slash in a password as %2F, and an @ in a path as %40."
            )
        if not is_url(absolute(folder)) and not os.path.isdir(absolute(folder)):
            raise InputError(
                f"{folder}: this is not a folder. Give the folder that holds the images."
            )
    return list(map(normalised, given))
