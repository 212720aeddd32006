"""Write a tool's files aside and then move them into place, so that a failure leaves nothing."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workflow.errors import WorkflowError
from workflow.io.files import Location, absolute, is_url
from workflow.io.urls import shown

REPLACING = "Pass --overwrite (overwrite=True) to replace {}, or choose another output path."


def output_path(output: Location, store: str) -> Path:
    """store: its absolute location."""
    location = absolute(output)
    if is_url(location):
        raise WorkflowError(
            f"{shown(location)}: this output goes to a file system only. Give a path, and copy "
            "the result afterwards."
        )
    path = Path(location).resolve()
    if not is_url(store) and path.is_relative_to(Path(store).resolve()):
        raise WorkflowError(f"{output}: this is inside the store. Choose a path outside it.")
    return path


@contextmanager
def explained(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WorkflowError(
            f"{output}: cannot write: {error.strerror}. Check that there is room, and that this "
            "machine and any workers can write there."
        ) from None


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """A new folder. Unlike tempfile's, it has the usual permissions, so it may become an output."""
    staging = folder / f".mask-workflow-{uuid.uuid4().hex}"
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        # Renamed first, because a running task may add files faster than they are removed.
        if staging.exists():
            shutil.rmtree(staging.rename(f"{staging}-done"), ignore_errors=True)


@contextmanager
def new_file(output: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a path to write, which then becomes `output`."""

    def require_free() -> None:
        if output.exists() and not output.is_file():
            raise WorkflowError(f"{output}: this is not a plain file. Give a file's name.")
        if output.exists() and not overwrite:
            raise WorkflowError(f"{output}: this file exists. {REPLACING.format('it')}")

    with explained(output):
        require_free()
        with staging_in(output.parent) as staging:
            yield staging / output.name
            require_free()
            (staging / output.name).replace(output)
