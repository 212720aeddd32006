"""The options that several commands share."""

from collections.abc import Callable

import click


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_INPUT_OPTIONS):
        command = option(command)
    return command


def _only_one(
    context: click.Context, option: click.Parameter, names: tuple[str, ...]
) -> str | None:
    if len(set(names)) > 1:
        raise click.BadParameter("give one. Build a store for each split, and concat them.")
    return names[0] if names else None


_INPUT_OPTIONS = [
    click.argument("annotations", nargs=-1, required=True),
    click.option(
        "--images",
        metavar="DIR",
        multiple=True,
        help="The images' folder; or repeat it, once for each of ANNOTATIONS.",
    ),
    click.option(
        "--format",
        default="auto",
        metavar="NAME",
        help="coco, voc, yolo, labelme, cvat, label-studio, semantic-masks or instance-masks.  "
        "[default: auto, by content]",
    ),
    click.option(
        "--split",
        metavar="NAME",
        multiple=True,
        callback=_only_one,
        help="Only this split, such as train or val.",
    ),
    click.option(
        "--subset",
        metavar="LIST",
        multiple=True,
        callback=lambda _, __, given: given[0] if len(given) == 1 else given or None,
        help="Only these images: a file of ids or file names, or a,b,c. May be repeated.",
    ),
    click.option(
        "--config",
        metavar="FILE|PRESET",
        help="A TOML file of settings, or a preset: dali, detectron2, mxnet, stuff171, "
        "torchvision, voc21.",
    ),
    click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="One setting, such as masks.overlap=last. May be repeated.",
    ),
]


workers_option = click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="Tasks that the local cluster runs at a time.  [default: one for each core]",
)
scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Run on this Dask cluster instead: its address, or scheduler file.",
)


def require_one_cluster(workers: int | None, scheduler: str | None) -> None:
    if workers and scheduler:
        raise click.UsageError(
            "--workers sizes the local cluster, so it cannot go with --scheduler."
        )
