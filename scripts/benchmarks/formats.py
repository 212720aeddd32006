"""Time the whole job on each tool's files, beside the libraries that make masks from them.

A peer runs on every core, each process on a data set of its own. It is timed on a share of the
images, and its work is scaled to all of them; its start is counted once. On the dense images, some
peers need 10 GB or more. Their environment is made with:

    pip install supervision datumaro ultralytics labelme label-studio-sdk pycocotools
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks import tool_files
from benchmarks.measuring import PEERS, print_machine, run_process

CORES = os.cpu_count() or 1


class Tool(NamedTuple):
    """given: what `run` is given, within the folder. peers: of peers/tool_readers.py."""

    write: Callable[[tool_files.Folder], None]
    given: str
    peers: tuple[str, ...]


TOOLS = {
    "yolo": Tool(tool_files.yolo, "data.yaml", ("supervision-yolo", "ultralytics")),
    "labelme": Tool(tool_files.labelme, ".", ("supervision-labelme", "labelme")),
    "cvat": Tool(tool_files.cvat, "annotations.xml", ("datumaro-cvat",)),
    "label-studio": Tool(tool_files.label_studio, "tasks.json", ("label-studio-sdk",)),
    "voc": Tool(tool_files.voc, "Annotations", ("datumaro-voc",)),
    "voc-polygons": Tool(tool_files.voc_polygons, "Annotations", ("supervision-voc",)),
    "semantic-masks": Tool(tool_files.semantic_masks, "SegmentationClass", ("datumaro-masks",)),
    "instance-masks": Tool(tool_files.instance_masks, "SegmentationObject", ("datumaro-masks",)),
}
SCENES = {"usual": cache(tool_files.usual_scenes), "dense": cache(tool_files.dense_scenes)}


def input_folder(
    options: argparse.Namespace, name: str, kind: str, count: int, part: int = 0
) -> Path:
    """Write a data set, unless an earlier run did. part: which of a peer's processes it is for."""
    path = options.inputs / f"{name}-{kind}-{count}-{part}"
    if not path.exists():
        shutil.rmtree(unfinished := options.inputs / "unfinished", ignore_errors=True)
        scenes = SCENES[kind](options.sample)
        TOOLS[name].write(tool_files.Folder(unfinished, scenes, count, part * count))
        unfinished.rename(path)
    return path


def time_ours(name: str, folder: Path) -> tuple[float, int]:
    """Returns the seconds and the peak bytes."""
    format = ["--format", name] * name.endswith("-masks")
    with tempfile.TemporaryDirectory() as scratch:
        command = ["-m", "workflow", "run", folder / TOOLS[name].given, "-o", f"{scratch}/store"]
        return run_process([sys.executable, *command, *format])[:2]


def time_peer(python: str, peer: str, folders: list[Path], images: int) -> tuple[float, int]:
    """Returns the seconds for so many images, and the peak bytes on those in `folders`."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(CORES) as pool:
        script = [python, PEERS / "tool_readers.py", peer]
        runs = list(pool.map(run_process, ([*script, f, f"{scratch}/{f.name}"] for f in folders)))
    counts, work = zip(*(map(float, output.split()[-2:]) for *_, output in runs), strict=True)
    start = min(seconds - own for (seconds, *_), own in zip(runs, work, strict=True))
    return start + sum(work) / sum(counts) * images / CORES, sum(peak for _, peak, _ in runs)


def compare(options: argparse.Namespace, name: str, kind: str, images: int, share: int) -> None:
    """share: the images of each of a peer's processes."""
    folders = [input_folder(options, name, kind, share, part) for part in range(CORES)]
    whole = input_folder(options, name, kind, images)
    if kind == "usual" or not options.images:
        time_ours(name, folders[0])  # It compiles the kernels.
    seconds, peak = time_ours(name, whole)
    print(f"{name}, {images:,} {kind} images: {seconds:.1f} s, {peak / 1e9:.2f} GB", flush=True)
    for peer in TOOLS[name].peers if options.peer_python else ():
        theirs, peak = time_peer(options.peer_python, peer, folders, images)
        measured = f"timed on {share * CORES:,} images, with {peak / 1e9:.2f} GB"
        print(f"    {theirs / seconds:6.1f}x  {peer}, {theirs:,.1f} s; {measured}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a COCO instances file")
    parser.add_argument("--inputs", type=Path, help="a folder that keeps the input for later runs")
    parser.add_argument("--peer-python", help="the Python of an environment that has the peers")
    parser.add_argument("--only", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--images", type=int, default=100_000, help="like the sample's; 0 skips")
    parser.add_argument("--peer-images", type=int, default=216, help="for each core")
    parser.add_argument("--dense-images", type=int, default=32, help="0 skips them")
    arguments = parser.parse_args()
    print_machine()
    height, width = tool_files.DENSE_SIZE
    print(f"A dense image is {height:,} x {width:,}, with {tool_files.DENSE_OBJECTS} objects.")
    with tempfile.TemporaryDirectory() as inputs:
        arguments.inputs = arguments.inputs or Path(inputs)
        for tool in arguments.only:
            if arguments.images:
                compare(arguments, tool, "usual", arguments.images, arguments.peer_images)
            if arguments.dense_images:
                compare(arguments, tool, "dense", arguments.dense_images, 1)
