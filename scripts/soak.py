"""Run a job again and again on a real cluster, and break things at seeded moments.

Each job is continued until it ends. Its shards must then be an undisturbed run's, byte for byte,
and no partition that was finished at the time of a fault may have been written again.
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import fsspec
from rig import Process, Rig, wait_until
from soak_driver import RANGES

DEATHS = ("worker", "scheduler", "driver", "sigterm")
ANYWHERE = (*DEATHS, "duplicate", "second-run")
FAULTS = (*ANYWHERE, "failed-write", "full-disk")
_FAULTS_A_JOB = 8


class Soak:
    """command: the arguments of `run`, but for its output and its cluster.

    while_indexing: counts the faults that were made before a job had begun to render.
    """

    def __init__(self, rig: Rig, command: Sequence[object], seed: int) -> None:
        self._rig, self._random = rig, random.Random(seed)
        self._command = (
            sys.executable,
            Path(__file__).with_name("soak_driver.py"),
            "run",
            *command,
            "--device",
            "cpu",
        )
        self.while_indexing: Counter[str] = Counter()
        self._orders = rig.folder / "orders"
        self._orders.mkdir()
        undisturbed = rig.start(*self._command, "-o", rig.folder / "undisturbed")
        self._start_cluster()
        assert undisturbed.wait() == 0, undisturbed.log.read_text()
        self._expected = _shards(str(rig.folder / "undisturbed"))
        self._partitions = len(_files(str(rig.folder / "undisturbed/_workflow/records")))

    def job(self, store: str, faults: Sequence[str], early: int = 0) -> list[str]:
        """Returns the faults that were made, which are fewer if the job ended first.

        early: how many of them to aim at indexing.
        """
        self._store, self._drivers = store, []
        finished, made = {}, []
        for fault, moment in zip(
            faults, sorted(self._random.sample(range(RANGES), early)), strict=False
        ):
            moment = max(moment, self._scratch_files() + 1 if made else 0)
            wait_until(lambda: not self._keep_going() or self._is_past(moment))  # noqa: B023
            is_early = not self._is_rendering()
            if self._keep_going() and self._make(fault):
                made.append(fault)
                self.while_indexing[fault] += is_early
        faults = faults[early:]
        moments = sorted(self._random.randrange(self._partitions * 3 // 4) for _ in faults)
        for fault, moment in zip(faults, moments, strict=True):
            moment = max(moment, len(self._done()) + 1 if made else 0)
            wait_until(lambda: not self._keep_going() or len(self._done()) >= moment)  # noqa: B023
            time.sleep(self._random.uniform(0, 0.02))
            if not self._keep_going() or len(done := self._done()) == self._partitions:
                break
            finished |= self._stamps(done) | finished
            made += [fault] if self._make(fault) else []
        wait_until(lambda: not self._keep_going(), seconds=600)
        assert _shards(store) == self._expected, f"{store} differs after {made}"
        assert finished.items() <= self._stamps(self._done()).items(), f"rewritten after {made}"
        return made

    def _make(self, fault: str) -> bool:
        if fault == "worker":
            self._workers.pop(self._random.randrange(2)).kill()
            self._workers.append(self._start_worker())
        elif fault == "scheduler":
            self._scheduler.kill()
            self._wait_for_drivers()
            for worker in self._workers:
                worker.kill()
            self._start_cluster()
        elif fault in ("driver", "sigterm"):
            for driver in self._drivers:
                driver.send_signal(signal.SIGKILL if fault == "driver" else signal.SIGTERM)
            self._wait_for_drivers()
        elif fault == "second-run":
            self._start_driver()
        else:
            (order := self._orders / fault).touch()
            wait_until(lambda: not order.exists() or not self._keep_going())
            if order.exists():
                order.unlink()
                return False
        return True

    def _keep_going(self) -> bool:
        """Run the command again if it stopped as it may. False once every run has succeeded."""
        for driver in list(self._drivers):
            if driver.poll():
                self._drivers.remove(driver)
                assert "Free some space" in _clean_log(driver), _clean_log(driver)
        if not self._drivers:
            self._start_driver()
        return any(driver.returncode != 0 for driver in self._drivers)

    def _wait_for_drivers(self) -> None:
        for driver in self._drivers:
            driver.wait(60)
            _clean_log(driver)
        self._drivers.clear()

    def _start_driver(self) -> None:
        where = "-o", self._store, "--scheduler", self._rig.file
        self._drivers.append(self._rig.start(*self._command, *where))

    def _start_cluster(self) -> None:
        self._scheduler = self._rig.scheduler()
        self._workers = [self._start_worker(), self._start_worker()]

    def _start_worker(self) -> Process:
        return self._rig.worker("--preload", Path(__file__).with_name("soak_worker.py"))

    def _is_rendering(self) -> bool:
        return bool(_files(f"{self._store}/_workflow/job.json"))

    def _scratch_files(self) -> int:
        """Indexing writes two for each range."""
        return len(_files(f"{self._store}/_workflow-scratch"))

    def _is_past(self, scratch_files: int) -> bool:
        return self._scratch_files() >= scratch_files or self._is_rendering()

    def _done(self) -> set[str]:
        return {Path(key).stem for key in _files(f"{self._store}/_workflow/records")}

    def _stamps(self, partitions: set[str]) -> dict[str, object]:
        return {
            key: [each.get(name) for name in ("ino", "mtime", "LastModified")]
            for key, each in _files(self._store).items()
            if key.partition("/c.")[2].partition(".")[0] in partitions
        }


def _clean_log(driver: Process) -> str:
    log = driver.log.read_text()
    assert "Traceback" not in log, log
    return log


def _files(folder: str) -> dict[str, dict]:
    system, root = fsspec.url_to_fs(folder, use_listings_cache=False)
    return {key.removeprefix(root): each for key, each in system.find(root, detail=True).items()}


def _shards(store: str) -> dict[str, bytes]:
    system, root = fsspec.url_to_fs(store, use_listings_cache=False)
    keys = [key for key in _files(store) if "/c." in key]
    return dict(zip(keys, system.cat_ranges([root + key for key in keys], 0, None), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    made: Counter[str] = Counter()
    draw, jobs = random.Random(arguments.seed), 0
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
        command = arguments.annotations.absolute(), "--set", "store.partition_size=2"
        soak = Soak(rig, command, arguments.seed)
        while (left := arguments.faults - made.total()) > 0:
            faults = draw.choices(FAULTS, k=min(left, _FAULTS_A_JOB))
            made.update(soak.job(f"{folder}/{(jobs := jobs + 1)}.zarr", faults, len(faults) // 2))
            print(f"Job {jobs} is whole, after {made.total()} faults in all", flush=True)
    print(f"In all: {dict(made)}\nWhile indexing: {dict(soak.while_indexing)}")


if __name__ == "__main__":
    main()
