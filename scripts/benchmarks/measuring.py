"""Timing and reporting shared by the benchmarks."""

import os
import platform
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

PEERS = Path(__file__).with_name("peers")


def best_times(contenders: Mapping[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    """Each one's best time in seconds. They take turns, so a slow spell hits them all."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def run_process(command: Sequence[object]) -> tuple[float, int, str]:
    """Seconds from start to exit, the peak bytes of it and its children, and its output."""
    os.sync()
    peak = 0
    ended = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not ended.wait(0.1):
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))

    started = time.perf_counter()
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    threading.Thread(target=watch).start()
    output, _ = process.communicate()
    seconds = time.perf_counter() - started
    ended.set()
    if process.returncode:
        raise SystemExit(output.decode())
    return seconds, peak, output.decode()


def folder_size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def print_machine() -> None:
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")


def print_comparison(work: str, seconds: Mapping[str, float], items: int, unit: str) -> None:
    """`seconds` has ours first, then the peers'."""
    (_, ours), *peers = seconds.items()
    print(f"{work}: {ours / items * 1e6:,.1f} µs {unit}")
    for name, theirs in peers:
        print(f"    {theirs / ours:6.1f}x  {name}, {theirs / items * 1e6:,.1f} µs", flush=True)
