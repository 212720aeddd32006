"""Put files into a store's folder so that a crash, or a task that runs twice, loses nothing."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from workflow.errors import StoreError
from workflow.store.manifest import (
    COMMIT_KEY,
    OWN_FOLDER,
    OWNER_KEY,
    RECORDS,
    Job,
    Record,
    Shard,
    record_key,
)

_STAGING = f"{OWN_FOLDER}/staging"
_GROUPS = ("images", "input", "masks", "objects", "rois")
_SHARD_NAME = re.compile(r"c\.([0-9]+)(\.[0-9]+)*")
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


@dataclass(frozen=True)
class StoreWriter:
    """One run's access to a store. It is sent to the workers.

    Files are written into this run's staging folder and then linked into place. A task that
    outlives its run finds that folder gone, and so cannot touch a later store.
    """

    root: Path
    run: str = field(default_factory=lambda: uuid.uuid4().hex)

    def owner(self) -> Job | None:
        """The job whose store this is; None if the place is free. Anything else is refused."""
        with self._explained():
            if (self.root / OWNER_KEY).is_file():
                try:
                    return msgspec.json.decode((self.root / OWNER_KEY).read_bytes(), type=Job)
                except msgspec.DecodeError:
                    raise StoreError(
                        f"{self.root}: {OWNER_KEY} is damaged. Delete the store or choose another "
                        "output path."
                    ) from None
            if self.root.exists() and not (self.root.is_dir() and self._is_vacant()):
                raise StoreError(
                    f"{self.root}: this exists and is not a mask-workflow store, so it is never "
                    "replaced. Choose another output path, or move it away."
                )
        return None

    def is_finished(self) -> bool:
        return (self.root / COMMIT_KEY).exists()

    def claim(self, job: Job, arrays: Iterable[str]) -> None:
        """Mark the folder as `job`'s, unless it already is, and make the tasks' folders."""
        with self._explained():
            self._staging.mkdir(parents=True)
            self.publish([(OWNER_KEY, msgspec.json.encode(job))])
            owner = self.owner()
            if owner is None or owner.id != job.id:
                raise StoreError(
                    f"{self.root}: another job has just started writing here. "
                    "Choose another output path."
                )
            folders = [self.root / path for path in (*arrays, RECORDS)]
            for folder in folders:
                folder.mkdir(parents=True, exist_ok=True)
            for parent in {self.root, *(folder.parent for folder in folders)}:
                _sync_folder(parent)

    def publish(self, files: Iterable[tuple[str, bytes]]) -> dict[str, Shard]:
        """Create each file unless it exists, durably. Returns what each key then holds."""
        stored = {}
        with self._explained(), ExitStack() as leftovers:
            staged = {}
            for key, content in files:
                staged[key] = Path(f"{self._staging}/{uuid.uuid4().hex}")
                leftovers.callback(staged[key].unlink, missing_ok=True)
                staged[key].write_bytes(content)
                stored[key] = Shard.of(content)
            # Syncing them together lets the file system commit its journal once, not once each.
            for path in staged.values():
                _sync(path, os.O_RDWR)
            for key, path in staged.items():
                if not _link(path, self.root / key):
                    stored[key] = Shard.of((self.root / key).read_bytes())
            for folder in {os.path.dirname(key) for key in stored}:
                _sync_folder(self.root / folder)
        return stored

    def record(self, partition: int) -> Record | None:
        """The partition's completion record, if it has a readable one."""
        path = self.root / record_key(partition)
        with self._explained(), suppress(FileNotFoundError):
            try:
                return msgspec.json.decode(path.read_bytes(), type=Record)
            except msgspec.DecodeError:
                path.unlink()
        return None

    def commit(self, documents: dict[str, bytes]) -> None:
        """Write Zarr's metadata, the root's last: that is what makes the store open."""
        self.publish((key, text) for key, text in documents.items() if key != COMMIT_KEY)
        self.publish([(COMMIT_KEY, documents[COMMIT_KEY])])
        self._revoke_staging()

    def clear(self) -> None:
        """Remove the store's own files, and no others. It stops opening before any data goes."""
        with self._explained():
            groups, arrays = self._uncommit()
            shutil.rmtree(self.root / RECORDS, ignore_errors=True)
            for shard, _ in _shards_in(arrays):
                shard.unlink()
            for folder in (*arrays, *groups):
                with suppress(OSError):  # missing, or it holds a file of the user's
                    folder.rmdir()

    def drop(self, partitions: Collection[int]) -> None:
        """Make the store unfinished, with these partitions still to do."""
        with self._explained():
            _, arrays = self._uncommit()
            # The records go last: without its record, a damaged shard would be taken as written.
            for shard, partition in _shards_in(arrays):
                if partition in partitions:
                    shard.unlink()
            for partition in partitions:
                (self.root / record_key(partition)).unlink(missing_ok=True)

    @contextmanager
    def open_to_workers(self) -> Iterator[Path]:
        """A new file in the output, for workers to show that they share it. Nothing stays."""
        with self._explained():
            made = [each for each in (self._staging, *self._staging.parents) if not each.exists()]
            self._staging.mkdir(parents=True)
            (token := self._staging / "token").touch()
        try:
            yield token
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
            for folder in made:
                with suppress(OSError):
                    folder.rmdir()

    def release(self) -> None:
        """Give up a cleared folder: to another job, or for good."""
        with self._explained():
            shutil.rmtree(self.root / OWN_FOLDER)

    @property
    def _staging(self) -> Path:
        return self.root / _STAGING / self.run

    def _uncommit(self) -> tuple[list[Path], list[Path]]:
        """Remove Zarr's metadata, the root's first. Returns the groups' and the arrays' folders."""
        self._revoke_staging()
        (self.root / COMMIT_KEY).unlink(missing_ok=True)
        _sync_folder(self.root)
        groups = [self.root / group for group in _GROUPS]
        arrays = [folder for group in groups for folder in group.glob("*/")]
        for folder in (*groups, *arrays):
            (folder / COMMIT_KEY).unlink(missing_ok=True)
        return groups, arrays

    def _is_vacant(self) -> bool:
        """Whether the folder is empty, but for what a run leaves if it dies before its claim."""
        return all(
            entry.name == ".DS_Store" or (entry.name == OWN_FOLDER and self._only_staging(entry))
            for entry in self.root.iterdir()
        )

    def _only_staging(self, folder: Path) -> bool:
        return folder.is_dir() and all(entry == self.root / _STAGING for entry in folder.iterdir())

    def _revoke_staging(self) -> None:
        # Renamed first, because a running task may add files faster than they are removed.
        with suppress(FileNotFoundError):
            (self.root / _STAGING).rename(self.root / f"{_STAGING}-{uuid.uuid4().hex}")
        for revoked in self.root.glob(f"{_STAGING}-*"):
            shutil.rmtree(revoked, ignore_errors=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = (
                "Free some space; the same command then continues."
                if error.errno in (errno.ENOSPC, errno.EDQUOT)
                else "Check that this machine and every worker can write there."
            )
            raise StoreError(f"{self.root}: cannot write: {error.strerror}. {remedy}") from error


def _shards_in(folders: list[Path]) -> list[tuple[Path, int]]:
    """Each with its partition."""
    files = [file for folder in folders for file in folder.iterdir()]
    return [(file, int(name[1])) for file in files if (name := _SHARD_NAME.fullmatch(file.name))]


def _link(staged: Path, final: Path) -> bool:
    """Give a file its final name, unless that is taken."""
    try:
        os.link(staged, final)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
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
    with suppress(PermissionError):  # Windows cannot open a folder, and has no need to.
        _sync(folder, os.O_RDONLY)
