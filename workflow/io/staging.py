"""Write output files in a staging folder and then move them, so that a failure leaves nothing."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import locket

from workflow.errors import WorkflowError
from workflow.io.locations import Location, absolute, is_url
from workflow.io.urls import shown

REPLACING = "Pass --overwrite (overwrite=True) to replace {}, or choose another output path."
_STAGING = ".mask-workflow-"
_CANNOT_RENAME = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EXDEV)
_CREATE = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)


class NoRenaming(OSError):
    """The file system cannot rename, as a mounted bucket cannot."""


def output_path(output: Location, store: str) -> Path:
    """Resolve `output`, which must be local and outside `store`, an absolute path or a URL."""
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
    """Turn an OSError into a WorkflowError about writing `output`."""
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
    """Make a temporary folder in `folder`, locked to tell it from one that a killed process left.

    Unlike tempfile's, it has the usual permissions, so it may be renamed to be the output.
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
def new_file(output: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """Open a staged file for writing. It becomes `output` if the block succeeds."""

    def require_free() -> None:
        if output.exists() and not output.is_file():
            raise WorkflowError(f"{output}: this is not a plain file. Give a file's name.")
        if output.exists() and not overwrite:
            raise WorkflowError(f"{output}: this file exists. {REPLACING.format('it')}")

    with explained(output):
        require_free()
        with staging_in(output.parent) as staging:
            with (staging / output.name).open("wb") as file:
                yield file
            require_free()
            (staging / output.name).replace(output)


@contextmanager
def new_files(
    output: Path, names: Collection[str], require_free: Callable[[], None]
) -> Iterator[Path]:
    """Yield a staging folder for `write_files`. If the block succeeds, its files move to `output`.

    names: of all the files, as relative paths with slashes.
    require_free: raises if they may not be written. It is called before the block and after it, if
        `output` exists.
    """
    folders = {name.rpartition("/")[0] for name in names}

    def make_folders(root: Path) -> None:
        for folder in folders:
            (root / folder).mkdir(parents=True, exist_ok=True)

    if existed := output.exists():
        require_free()
        remove_leftovers(output.parent)
    with staging_in(output if existed else output.parent) as staging:
        make_folders(staging)
        yield staging
        if not output.exists():
            staging.rename(output)
            return
        require_free()
        make_folders(output)
        for name in names:
            os.replace(f"{staging}/{name}", f"{output}/{name}")


def write_files(staging: Location, files: Iterable[tuple[str, bytes]]) -> None:
    """Write each name's content in a staging folder.

    Files are never truncated, so that a task's second attempt cannot damage its first one's.
    """
    for name, content in files:
        descriptor = os.open(f"{staging}/{name}", _CREATE, 0o666)
        try:
            while content:
                content = content[os.write(descriptor, content) :]
        finally:
            os.close(descriptor)
