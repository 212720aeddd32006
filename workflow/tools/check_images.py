"""Decode every image of a job's input, and report those that would fail or mislead training."""

from concurrent.futures import ThreadPoolExecutor

from dask.system import CPU_COUNT

from workflow.errors import InputError
from workflow.images import depth
from workflow.images.pixels import Undecodable
from workflow.problems import Kind, Problem
from workflow.tasks.pixel_tiles import image_reader
from workflow.tasks.plan import Plan
from workflow.tasks.progress import Progress
from workflow.tools.decoder_processes import decoder_pool

_MAX_PROCESSES = 16
_PIXELS_AT_ONCE = 2**28
_READERS_PER_PROCESS = 4
_QUEUED = 1024


def check_images(plan: Plan, stored: list[int], progress: Progress) -> list[Problem]:
    """Read each file once, and decode it as `Sample.image` does.

    stored: the rows of the images that the store would hold. The pixel range is checked on those.
    """
    data, images, rows = plan.data, plan.data.images, plan.images.tolist()
    problems: list[Problem] = []
    spreads: dict[int, depth.ValueRange] = {}
    given = plan.config.images.pixel_range

    def note(kind: Kind, row: int, detail: str) -> None:
        problems.append(data.image_problem(kind, row, detail))

    def examine(row: int) -> None:
        image, name = image_reader(images, data.folders, row), images.file_names[row]
        declared = image.size
        try:
            content = image if image.tiff() else image.encoded
        except InputError as error:
            return note(Kind.IMAGE_MISSING, row, str(error))
        found = inspect(content, declared, plan.config.images.bands, given)
        if isinstance(found.failure, Undecodable):
            failure = Undecodable(str(found.failure) or found.warnings)
            return note(Kind.IMAGE_MISSING, row, failure.message(image.place))
        if found.failure:
            return note(
                Kind.IMAGE_MISSING,
                row,
                f"{image.place}: {found.failure.removeprefix(f'{image.place}: ')}",
            )
        if found.size != declared:
            kind = Kind.IMAGE_TURNED if found.is_turned else Kind.IMAGE_SIZE
            note(kind, row, "{!r} is {} x {}, not {} x {}".format(name, *found.size, *declared))
        if found.warnings:
            note(Kind.DECODER_WARNING, row, f"{name!r}: {found.warnings}")
        if found.spread:
            spreads[row] = found.spread

    largest = max((int(images.heights[row]) * int(images.widths[row]) for row in rows), default=0)
    at_once = max(_PIXELS_AT_ONCE // max(largest, 1), 1)
    processes = min(CPU_COUNT, _MAX_PROCESSES, at_once)
    with (
        decoder_pool(processes) as inspect,
        ThreadPoolExecutor(min(_READERS_PER_PROCESS * processes, at_once)) as readers,
        progress.stage("Decoding", len(rows)) as advance,
    ):
        for start in range(0, len(rows), _QUEUED):
            for _ in readers.map(examine, rows[start : start + _QUEUED]):
                advance(1)
    positions = depth.sampled(len(stored), lambda at: images.file_names[stored[at]])
    sample = [spreads.get(stored[at]) for at in positions]
    ranges = {spread.declared for spread in spreads.values()}
    complaints = {each: depth.range_error(each, given, sample, len(stored)) for each in ranges}
    for row, spread in spreads.items():
        if complaint := complaints[spread.declared]:
            note(Kind.NEEDS_PIXEL_RANGE, row, complaint)
        elif spread.is_low_contrast and not given:
            note(Kind.LOW_CONTRAST, row, f"{images.file_names[row]!r} has {spread}")
    return problems
