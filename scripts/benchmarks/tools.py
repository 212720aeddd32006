"""Time `export`, `preview` and `info` as whole commands, beside the job and the usual script."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from benchmarks.grow_sample import TRAIN2017_IMAGES, grow
from benchmarks.measuring import PEERS, folder_size, print_machine, run_process
from PIL import Image

import workflow

COMPARED = 200


def ours(*arguments: object) -> float:
    return run_process([sys.executable, "-m", "workflow", *arguments])[0]


def measure(annotations: Path, folder: Path) -> None:
    store = folder / "store.zarr"
    # The script's overlap rule, so that both write the same pixels.
    job = ours("run", annotations, "-o", store, "--set", "masks.overlap=highest-label")
    dataset = workflow.open(store)
    images, common = len(dataset), dataset.classes[dataset.statistics.objects.argmax()]
    print(f"{images:,} images\n  run: {job:.2f} s")
    choices = [[], ["--class", common], ["--id", dataset.image_ids[-1]]]
    choices += [["--problems"]] * bool(dataset.problems)

    for choice in choices:
        seconds = ours("preview", store, "-o", folder / "sheet.png", *choice)
        print(
            f"  preview {' '.join(map(str, choice))}: {seconds:.2f} s, {seconds / job:.1%} of run"
        )
    print(f"  info: {ours('info', store):.2f} s")
    seconds = ours("export", store, "-o", folder / "coco.json", "--format", "coco")
    print(f"  export coco: {seconds:.2f} s")
    pngs = ours("export", store, "-o", folder / "ours", "--format", "png")
    print(f"  export png: {pngs:.2f} s, {folder_size(folder / 'ours') / 1e6:,.0f} MB", flush=True)
    script = PEERS / "usual_pngs.py"
    usual = run_process([sys.executable, script, annotations, folder / "usual"])[0]
    print(f"  usual script: {usual:.2f} s, {folder_size(folder / 'usual') / 1e6:,.0f} MB")
    print(f"    {usual / pngs:.1f}x export; {usual / (job + pngs):.1f}x run and export together")
    for file in sorted((folder / "usual").iterdir())[:: max(images // COMPARED, 1)]:
        if not np.array_equal(Image.open(file), Image.open(folder / "ours" / file.name)):
            raise SystemExit(f"The two {file.name} differ.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="a COCO instances file, to be grown")
    parser.add_argument("--images", type=int, nargs="+", default=[5000, TRAIN2017_IMAGES])
    given = parser.parse_args()
    print_machine()
    with TemporaryDirectory() as scratch:  # so that no timing includes compiling
        ours("demo", scratch)
        ours("export", f"{scratch}/demo.zarr", "-o", f"{scratch}/pngs", "--format", "png")
    for count in given.images:
        with TemporaryDirectory() as scratch:
            grow(given.sample, Path(scratch, "grown.json"), count)
            measure(Path(scratch, "grown.json"), Path(scratch))
