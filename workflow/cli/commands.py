"""The subcommands. Each imports what it needs, so that `--help` is quick."""

import atexit
import gc
import json
import logging
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import click

import workflow
from workflow.cli.options import (
    input_options,
    require_one_cluster,
    scheduler_option,
    workers_option,
)
from workflow.errors import WorkflowError
from workflow.io.urls import shown
from workflow.wording import counted


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WorkflowError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(workflow.__version__)
def main() -> None:
    """Turn COCO-style annotations into exact masks and Mask R-CNN targets, in Zarr."""
    # Garbage collection during imports and at exit would waste half a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up too
    # Dask and asyncio log tracebacks as connections close. Real errors are raised, not logged.
    logging.disable(logging.ERROR)


@main.command()
@click.option("-o", "--output", "store", required=True, metavar="STORE", help="The store to write.")
@input_options
@workers_option
@scheduler_option
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="cuda: use this machine's GPUs, or the cluster's.  [default: auto, the faster device on "
    "dask-cuda workers and the CPU elsewhere]",
)
@click.option("--overwrite", is_flag=True, help="Rebuild STORE if it exists.")
def run(
    config: str | None, assignments: tuple[str, ...], scheduler: str | None, **options: Any
) -> None:
    """Render annotations into a store. ANNOTATIONS: files, folders, globs, URLs or zip members."""
    from workflow.config import load_config

    require_one_cluster(options["workers"], scheduler)
    summary = workflow.run(config=load_config(config, assignments), client=scheduler, **options)
    click.echo(summary, err=True)


@main.command()
@input_options
@click.option("--json", "as_json", is_flag=True, help="Print every problem, as JSON.")
def check(config: str | None, assignments: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """List every problem in the input. It writes nothing, and exits as `run` would."""
    from workflow.config import load_config

    report = workflow.check(config=load_config(config, assignments), **options)
    if as_json:
        click.echo(json.dumps(report.as_data(), indent=2))
    elif report.images:
        click.echo(report)
    if report.errors:
        raise click.ClickException("\n".join(report.errors))


@main.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
def info(store: str, as_json: bool) -> None:
    """Describe a store or a view, with each class's objects, images and share of the pixels."""
    from workflow.tools.info import info_as_data, info_as_text

    dataset = workflow.open(store)
    if as_json:
        click.echo(json.dumps(info_as_data(dataset), indent=2))
    else:
        encoding = sys.stdout.encoding or "utf-8"  # On Windows, a pipe may not be UTF-8.
        text = info_as_text(shown(store), dataset).encode(encoding, "backslashreplace")
        click.echo(text.decode(encoding))


@main.command()
@click.argument("store")
@click.option("-o", "--output", required=True, metavar="SHEET.png", help="The sheet to write.")
@click.option("--id", "ids", multiple=True, metavar="ID", help="This image, or a,b,c. Repeatable.")
@click.option(
    "--class", "classes", multiple=True, metavar="NAME", help="Images with this class. Repeatable."
)
@click.option("--problems", is_flag=True, help="Images with reported problems, input errors first.")
@click.option(
    "--problem", "kinds", multiple=True, metavar="KIND", help="One kind, such as empty_mask."
)
@click.option(
    "-n", "--count", type=click.IntRange(min=1), help="How many.  [default: 12, or every --id]"
)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Seeds the random choice.")
@click.option(
    "--size", type=click.IntRange(min=160), default=480, show_default=True, help="An image's width."
)
@click.option(
    "--transform", metavar="RECIPE", help="Draw training samples of this recipe or TOML file."
)
@click.option("--images", metavar="DIR", multiple=True, help="Where the images are now.")
@click.option(
    "--pixel-range", type=(float, float), metavar="LOW HIGH", help="The values of black and white."
)
@click.option("--plain", is_flag=True, help="Leave the images out.")
@click.option("--overwrite", is_flag=True, help="Replace the output even if it is not a sheet.")
def preview(
    store: str, output: str, problems: bool, kinds: tuple[str, ...], **options: Any
) -> None:
    """Draw a contact sheet of masks, boxes and mask targets; by default of random images."""
    options["images"] = options["images"] or None
    click.echo(workflow.preview(store, output, problems=kinds or problems, **options), err=True)


@main.command()
@click.argument("store")
@click.option("-o", "--output", required=True, metavar="PATH", help="A folder, or a JSON file.")
@click.option(
    "--format",
    type=click.Choice(["png", "coco", "yolo"]),
    required=True,
    help="A PNG of labels for each image, COCO JSON, or a folder for Ultralytics.",
)
@click.option(
    "--masks",
    type=click.Choice(["semantic", "instance"]),
    default="semantic",
    show_default=True,
    help="The masks that the PNGs hold.",
)
@click.option(
    "--bright",
    is_flag=True,
    help="Give the PNGs preview's colours. Not for Detectron2, which reads them as greys.",
)
@click.option("--val", metavar="STORE", help="For yolo: the validation split.")
@click.option(
    "--images", metavar="DIR", multiple=True, help="For yolo and tiles: where the images are now."
)
@click.option("--val-images", metavar="DIR", multiple=True, help="The same for --val's images.")
@click.option("--polygons", is_flag=True, help="Give COCO JSON polygons in place of RLE.")
@workers_option
@scheduler_option
@click.option("--overwrite", is_flag=True, help="Replace files of the same names.")
def export(store: str, output: str, scheduler: str | None, **options: Any) -> None:
    """Write a store's masks as PNGs, or its objects as COCO JSON or YOLO labels."""
    require_one_cluster(options["workers"], scheduler)
    click.echo(workflow.export(store, output, client=scheduler, **options), err=True)


def _sample_size(_: click.Context, __: click.Parameter, text: str) -> int | None:
    return None if text == "all" else click.IntRange(min=1)(text)


@main.command()
@click.argument("store")
@click.option("--repair", is_flag=True, help="Drop damaged partitions, so that `run` redoes them.")
@click.option("--against", metavar="ANNOTATIONS", help="Compare masks with pycocotools' too.")
@click.option(
    "--sample",
    default="200",
    metavar="N|all",
    callback=_sample_size,
    show_default=True,
    help="How many images --against compares.",
)
def verify(store: str, repair: bool, against: str | None, sample: int | None) -> None:
    """Check every file of a store against its record."""
    from workflow.tools.verify import intact_message

    if damage := workflow.verify(store, repair=repair):
        remedy = "Those parts are dropped" if repair else "Copy it again, or pass --repair"
        lines = "".join(f"  {each}\n" for each in damage)
        raise click.ClickException(
            f"{shown(store)} is damaged:\n{lines}{remedy}; the command that made it then redoes "
            "them."
        )
    click.echo(intact_message(store), err=True)
    if against:
        from workflow.io.locations import absolute
        from workflow.store.saved_views import find_stores
        from workflow.tools.reference import compare_with_pycocotools

        (found, *others), rows, _ = find_stores(absolute(store))
        if any(each.location != found.location for each in others):
            raise click.ClickException("--against takes one store's input. Verify each by itself.")
        among = (
            None if rows is None else sorted(set((rows % found.manifest.layout.images).tolist()))
        )
        outcome = compare_with_pycocotools(found.location, against, sample, among)
        if outcome.skipped:
            skipped = counted(len(outcome.skipped), "image")
            click.echo(f"pycocotools cannot render {skipped}.", err=True)
        click.echo(outcome.summary(against), err=True)


@main.command()
@click.argument("folder", metavar="[DIR]", default="demo", type=click.Path(path_type=Path))
def demo(folder: Path) -> None:
    """Make a small synthetic data set in DIR (./demo), run it, and draw a sheet."""
    from workflow.tools.demo import SHEET, next_steps, write_demo_data

    annotations, images = write_demo_data(folder)
    store = str(folder / "demo.zarr")
    click.echo(f"Wrote {annotations} and the images in {images}", err=True)
    click.echo(workflow.run(annotations, store, images), err=True)
    sheet = folder / "sheet.png"
    click.echo(workflow.preview(store, sheet, **SHEET), err=True)
    click.echo(next_steps(folder, store, sheet), err=True)
