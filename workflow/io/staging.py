"""Write a tool's files aside and then move them into place, so that a failure leaves nothing."""

import errno
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import locket

from workflow.errors import WorkflowError
from workflow.io.locations import Location, absolute, is_url
from workflow.io.urls import shown

REPLACING = "Pass --overwrite (overwrite=True) to replace {}, or choose another output path."
_STAGING = ".mask-workflow-"
_CANNOT_RENAME = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EXDEV)


class NoRenaming(OSError):
    """The file system cannot rename, as a mounted bucket cannot."""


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
    except NoRenaming as error:
        raise WorkflowError(
            f"{output}: {error.strerror}. Write to a local disk, and copy the result."
        ) from None
    except OSError as error:
        raise WorkflowError(
            f"{output}: cannot write: {error.strerror}. Check that there is room, and that this "
            "machine and any workers can write there."
        ) from None


def require_renaming(folder: Path) -> None:
    """Raise an OSError unless files and folders can be renamed in `folder`."""
    trial = folder / uuid.uuid4().hex
    trial.mkdir()
    try:
        (trial / "file").touch()
        (trial / "file").rename(trial / "renamed")
        trial = trial.rename(f"{trial}-renamed")
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        raise NoRenaming(error.errno, "this file system cannot rename files and folders") from None
    finally:
        shutil.rmtree(trial, ignore_errors=True)


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """A new folder. Unlike tempfile's, it has the usual permissions, so it may become an output.

    A lock shows that it is in use, and so tells it from one that a killed process has left.
    """
    folder.mkdir(parents=True, exist_ok=True)
    remove_leftovers(folder)
    staging = folder / f"{_STAGING}{uuid.uuid4().hex}"
    with ExitStack() as held:
        held.callback(Path(f"{staging}.lock").unlink, missing_ok=True)
        with suppress(OSError):  # Where there are no locks, nothing is taken for a leftover.
            held.enter_context(locket.lock_file(f"{staging}.lock"))
        staging.mkdir()
        try:
            require_renaming(staging)
            yield staging
        finally:
            # Renamed first, because a running task may add files faster than they are removed.
            with suppress(OSError):
                staging = staging.rename(f"{staging}-done")
            shutil.rmtree(staging, ignore_errors=True)


def remove_leftovers(folder: Path) -> None:
    """Remove the staging folders in `folder` whose process has died."""
    for staging in folder.glob(f"{_STAGING}{'[0-9a-f]' * 32}*"):
        lock = folder / f"{staging.name[: len(_STAGING) + 32]}.lock"
        if staging != lock:
            with suppress(OSError, locket.LockError):
                with locket.lock_file(lock, timeout=0):
                    shutil.rmtree(staging)
                lock.unlink()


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
