"""Collect the problems of one batch of annotations, and judge a whole file by their counts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.table import Annotations, Origin
from workflow.config import Objects
from workflow.errors import InputError
from workflow.problems import Kind, Problem, file_to_name

# By file: the number of "objects" that are kept, and of each suspicious or lost kind and sign.
# Files of one image share "".
Tally = dict[str, dict[str, int]]

# Boxes that would lie in their image if read as corners; and those of them that, as read, do not.
FIT_AS_CORNERS, OVERRUN = "fit_as_corners", "overrun"
_ALLOW = 'or set objects.unusual = "allow" to accept the file as it is.'

# The kinds that are left out though no setting asks for it.
_LOST = {
    Kind.NOTHING: (
        "have neither a mask nor a usable box. A box is of no use if it is missing, or if its "
        "width or height is negative, as when sizes are written where the far corner belongs. "
        "Correct the boxes"
    ),
    Kind.NO_AREA: (
        "have no area, as lines, points and skeletons have none. LabelMe's own converter paints "
        "lines 10 pixels wide, but here they make no mask. Draw them as polygons"
    ),
}

# Each is ordinary in a few objects. The more telling causes come first.
_SUSPICIOUS = {
    Kind.NORMALISED: (
        "have all their coordinates within 0..1, so they look normalised, not in pixels. "
        "Multiply x by the image's width and y by its height"
    ),
    Kind.OUTSIDE: (
        "lie outside their images, so the declared image sizes are probably wrong. "
        "Correct the heights and widths"
    ),
    Kind.EMPTY_MASK: (
        "have a mask of no pixels. Check the coordinates' units and the images' sizes"
    ),
    Kind.BOX_DISAGREES: (
        "have a bbox that disagrees with their segmentation, so it is probably not "
        '[x, y, width, height]. Set objects.boxes = "mask" to take boxes from the masks'
    ),
    Kind.CROWD: (
        'are marked crowd, so they would give no targets. Set objects.crowd = "object" to treat '
        "them as ordinary objects"
    ),
}
# These settings leave out only objects that are not lost, so they must not make the lost look many.
_SOUND = (Kind.TOO_SMALL, Kind.MASKLESS_DROPPED)
_TALLIED = {*_SUSPICIOUS, *_LOST, *_SOUND}


class Findings:
    """The problems of M annotations, the row of each, and which annotations are still kept."""

    def __init__(
        self, title: str, settings: Objects, annotations: Annotations, origins: list[Origin]
    ) -> None:
        self._title, self._origins = title, origins
        self._stop = settings.invalid == "stop"
        self._annotations = annotations
        self.kept = np.ones(len(annotations), np.bool_)
        self.is_object = np.ones(len(annotations), np.bool_)  # Void is not.
        self.may_be_invalid = np.ones(len(annotations), np.bool_)
        self.earlier: Tally = {}  # of the annotations that were left out before these
        self._signs: dict[str, NDArray[np.int32]] = {}  # the file of each object that shows one
        self.problems: list[Problem] = []
        self.rows: list[int] = []

    def note(self, kind: Kind, where: NDArray[np.bool_]) -> None:
        """Record `kind` for each kept object that `where` (M,) marks."""
        rows = np.flatnonzero(where & self.kept & self.is_object)
        if len(rows):
            self._record(kind, rows, [""] * len(rows))

    def count(self, sign: str, where: NDArray[np.bool_]) -> None:
        """As `note`, for the tally only."""
        self._signs[sign] = self._annotations.file[where & self.kept & self.is_object]

    def leave_out(self, kind: Kind, where: NDArray[np.bool_]) -> None:
        self.note(kind, where)
        self.kept &= ~(where & self.is_object)

    def reject(self, complaints: Iterable[tuple[Any, str]]) -> None:
        """Stop at the first invalid annotation, or skip them all, as the settings say."""
        first: dict[int, str] = {}
        files, positions = self._annotations.file, self._annotations.positions
        for row, complaint in sorted(complaints, key=lambda c: (files[c[0]], positions[c[0]], c)):
            if self.kept[row] and self.may_be_invalid[row]:
                first.setdefault(int(row), complaint)
        rows = np.array(list(first)[: 1 if self._stop else None], np.int64)
        if len(rows):
            self._record(Kind.INVALID, rows, list(first.values())[: len(rows)])
            if self._stop:
                raise InputError(self.problems[-1].refusal(self._title))
            self.kept[rows] = False

    def tally(self, with_kept: bool = True) -> Tally:
        """with_kept: count the objects that are still kept, as no later step will."""
        annotations = self._annotations
        groups = ["" if origin.is_per_image else origin.file.name for origin in self._origins]
        tally: dict[str, Counter[str]] = defaultdict(Counter)
        kept = annotations.file[self.kept & self.is_object & with_kept]
        for name, files in ({"objects": kept} | self._signs).items():
            counts = np.bincount(files, minlength=len(groups))
            for group, count in zip(groups, counts.tolist(), strict=True):
                tally[group][name] += count
        for file, problem in zip(annotations.file[self.rows].tolist(), self.problems, strict=True):
            if problem.kind in _TALLIED:
                tally[groups[file]][problem.kind.value] += 1
        return add_tallies([self.earlier, tally])

    def _record(self, kind: Kind, rows: NDArray[np.int64], details: list[str]) -> None:
        annotations = self._annotations
        ids = msgspec.json.decode(annotations.ids[rows].as_list())
        places = zip(
            annotations.file[rows].tolist(), annotations.positions[rows].tolist(), strict=True
        )
        for (file, position), own_id, detail in zip(places, ids, details, strict=True):
            name = file_to_name(self._origins[file].file.name, self._title)
            self.problems.append(Problem(kind, position, own_id, detail, name))
        self.rows += rows.tolist()


def add_tallies(tallies: Iterable[Mapping[str, Mapping[str, int]]]) -> Tally:
    total: dict[str, Counter[str]] = defaultdict(Counter)
    for tally in tallies:
        for file, counts in tally.items():
            total[file].update(counts)
    return {file: dict(counts) for file, counts in total.items()}


def refuse_if_mostly_suspicious(title: str, settings: Objects, tally: Tally) -> None:
    """Stop if most of a file's objects are lost, or suspicious in one way: its store is useless."""
    if settings.unusual == "allow":
        return
    is_empty = not any(counts["objects"] for counts in tally.values())
    for file, counts in sorted(tally.items()):
        if cause := _why_useless(Counter(counts), is_empty):
            raise InputError(f"{file or title}: {cause}, {_ALLOW}")


def _why_useless(counts: Counter[str], is_empty: bool) -> str | None:
    """counts: of one file. is_empty: the job keeps no object at all."""
    objects, lost = counts["objects"], sum(counts[kind] for kind in _LOST)
    sound = objects + sum(counts[kind] for kind in _SOUND)
    if lost > sound and (lost >= 3 or is_empty):
        kind = max(_LOST, key=counts.__getitem__)
        return (
            f"{'most' if sound else 'all'} objects ({lost:,} of {lost + sound:,}) would be "
            f"lost: {'they' if counts[kind] == lost else f'{counts[kind]:,}'} {_LOST[kind]}"
        )
    # Of boxes that are corners, those towards the top left do not overrun their images.
    overrun, fitting = counts[OVERRUN], counts[FIT_AS_CORNERS]
    if overrun >= 3 and (2 if 10 * fitting < 9 * objects else 5) * overrun > objects:
        return (
            f"{overrun:,} of {objects:,} boxes overrun their images, and would fit as corners, so "
            "they are probably [x1, y1, x2, y2] and not [x, y, width, height]. Subtract the near "
            'corner from the far one, set objects.boxes = "mask" if there are masks'
        )
    for kind, cause in _SUSPICIOUS.items():
        if counts[kind] >= 3 and 2 * counts[kind] > objects:
            return f"most objects ({counts[kind]:,} of {objects:,}) {cause}"
    return None
