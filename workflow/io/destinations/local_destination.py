"""A `Destination` on a file system.

Files are written into their run's staging folder and then linked into place, and they leave by way
of it. A task or a driver that outlives its run finds it gone, and so cannot touch a later store.
"""

import errno
import os
import posixpath
import shutil
import uuid
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import locket

from workflow.io.destinations.destination import File, Revoked
from workflow.io.local import MISSING
from workflow.io.retries import retried
from workflow.io.staging import require_renaming

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EMLINK, errno.EXDEV)
_PASSING = (errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ESTALE, errno.ETIMEDOUT)


class LocalDestination:
    stops_late_writes = True

    def __init__(self, root: str, staging: str) -> None:
        self._root = Path(root)
        self._staging = self._root / staging
        lineage = (self._staging, *self._staging.parents)
        self._new_folders = [each for each in lineage if not os.path.lexists(each)]

    def read(self, key: str) -> bytes:
        return retried((self._root / key).read_bytes, _may_pass)

    def entries(self, folder: str) -> set[str]:
        path = self._root / folder
        try:
            return {posixpath.join(folder, name) for name in os.listdir(path)}
        except (FileNotFoundError, NotADirectoryError):
            return {str(path)} if path.exists() else set()  # Else writing says what is in the way.

    def sizes(self, folders: Iterable[str]) -> dict[str, int]:
        found, waiting = {}, list(folders)
        for folder in waiting:
            with suppress(*MISSING), os.scandir(self._root / folder) as entries:
                for entry in entries:
                    if entry.is_dir():
                        waiting += [f"{folder}/{entry.name}"] if "/" not in folder else []
                        continue
                    with suppress(FileNotFoundError):
                        found[f"{folder}/{entry.name}"] = entry.stat().st_size
        return found

    def admit(self) -> None:
        try:
            self.make_folders([self._staging])
        except FileNotFoundError:  # Another run that withdrew took an empty parent away.
            self.make_folders([self._staging])
        try:
            require_renaming(self._staging)
        except FileNotFoundError:
            raise Revoked from None
        except OSError:
            self.withdraw()
            raise

    def make_folders(self, folders: Iterable[str | Path]) -> None:
        made = [self._root / folder for folder in folders]

        def make() -> None:
            for folder in made:
                folder.mkdir(parents=True, exist_ok=True)
            for parent in {self._root.parent, self._root, *(folder.parent for folder in made)}:
                _sync_folder(parent)

        retried(make, _may_pass)

    def create(self, files: Sequence[File], is_durable: bool = True) -> dict[str, bytes]:
        try:
            # All is written anew, since a sync that has failed may report success next time.
            return retried(lambda: self._create(files, is_durable), _may_pass)
        except FileNotFoundError:
            self._require_staging()
            raise

    def remove(self, keys: Iterable[str]) -> None:
        paths, waste = [self._root / key for key in keys], self._staging / uuid.uuid4().hex
        for path in paths:
            try:
                path.rename(waste)
                waste.unlink()
            except FileNotFoundError:
                self._require_staging()
        for folder in {path.parent for path in paths}:
            with suppress(FileNotFoundError):
                _sync_folder(folder)

    def withdraw(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        _remove_if_empty(self._new_folders)

    def revoke(self) -> None:
        # Renamed first, because a running task may add files faster than they are removed.
        runs = self._staging.parent
        with suppress(FileNotFoundError):
            runs.rename(f"{runs}-{uuid.uuid4().hex}")
        for revoked in runs.parent.glob(f"{runs.name}-*"):
            shutil.rmtree(revoked, ignore_errors=True)

    def remove_folders(self, empty: Iterable[str], whole: str) -> None:
        for folder in (self._root / each for each in empty):
            _remove_if_empty([*folder.glob("*/"), folder])
        with suppress(FileNotFoundError):
            shutil.rmtree(self._root / whole)
        _remove_if_empty(self._new_folders)

    def _require_staging(self) -> None:
        if not self._staging.is_dir():
            raise Revoked from None

    def _create(self, files: Sequence[File], is_durable: bool) -> dict[str, bytes]:
        with ExitStack() as leftovers:
            staged = {}
            for key, content in files:
                staged[key] = Path(f"{self._staging}/{uuid.uuid4().hex}")
                leftovers.callback(staged[key].unlink, missing_ok=True)
                staged[key].write_bytes(content)
            # Syncing them together lets the file system commit its journal once, not once each.
            for path in staged.values() if is_durable else ():
                _sync(path, os.O_RDWR)
            taken = [key for key, path in staged.items() if not _link(path, self._root / key)]
            for folder in {os.path.dirname(key) for key in staged if is_durable}:
                _sync_folder(self._root / folder)
        return {key: (self._root / key).read_bytes() for key in taken}


def _may_pass(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _PASSING


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):  # missing, or it holds a file of the user's
            folder.rmdir()


def _link(staged: Path, final: Path) -> bool:
    """Give a file its final name, unless that is taken."""
    try:
        os.link(staged, final)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # All runs share the lock, so that looking and renaming are one step.
        with locket.lock_file(f"{staged.parents[1]}/lock"):
            if final.exists():
                return False
            os.rename(staged, final)
    return True


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_folder(folder: Path) -> None:
    try:
        _sync(folder, os.O_RDONLY)
    except OSError as error:  # Windows and its shares cannot, and have no need to.
        if error.errno not in (errno.EACCES, errno.EINVAL):
            raise
