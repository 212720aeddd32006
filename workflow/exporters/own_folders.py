"""Write an export that holds images, in place of an earlier one and of nothing else."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from workflow.dataset import Dataset
from workflow.errors import WorkflowError
from workflow.io.files import InputFile
from workflow.io.staging import REPLACING, explained, new_files


@contextmanager
def new_export(
    datasets: Iterable[Dataset], output: Path, entries: Sequence[str], mark: bytes, overwrite: bool
) -> Iterator[Path]:
    """Yield a staging folder. If the block succeeds, its `entries` move to `output`.

    entries: folders, of which the first is for images; and last a file that starts with `mark`.
    """

    def require_free() -> None:
        if not (taken := [each for each in entries if os.path.lexists(output / each)]):
            return
        file = output / entries[-1]
        if not (file.is_file() and InputFile.at(str(file)).read_range(0, len(mark)) == mark):
            raise WorkflowError(
                f"{output}: it has {taken[0]}, and is not an earlier export, so not even "
                "--overwrite replaces that. Choose another output path."
            )
        if not overwrite:
            raise WorkflowError(f"{output}: it holds an earlier export. {REPLACING.format('it')}")

    for dataset in datasets:
        _require_images_outside(dataset, output, entries)
    with explained(output), new_files(output, entries, require_free) as staging:
        yield staging
        require_free()
        for folder in entries[:-1]:  # An earlier export's files would be trained on too.
            with suppress(FileNotFoundError):
                (output / folder).rename(staging / f"earlier-{folder}")


def _require_images_outside(dataset: Dataset, output: Path, entries: Sequence[str]) -> None:
    for folder in (Path(each).resolve() for each in dataset.image_folders):
        is_inside = any(folder.is_relative_to(output / each) for each in entries)
        if not is_inside and output.is_relative_to(folder):
            start = (output / entries[0]).relative_to(folder).as_posix() + "/"
            is_inside = any(name.startswith(start) for name in dataset._file_names)
        if is_inside:
            raise WorkflowError(
                f"{output}: the store's own images are in here. Choose another output path."
            )
