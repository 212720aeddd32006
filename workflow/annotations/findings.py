"""Collect the problems of one batch of annotations, and judge a whole file by their counts."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow.annotations.table import Annotations
from workflow.config import Objects
from workflow.errors import InputError
from workflow.problems import Kind, Problem

# Each is ordinary in a few objects. The more telling causes come first.
_ODDITIES = {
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


class Findings:
    """The problems of M annotations, and which of those are still kept."""

    def __init__(self, file: str, settings: Objects, annotations: Annotations) -> None:
        self._file = file
        self._stop = settings.invalid == "stop"
        self._annotations = annotations
        self.kept = np.ones(len(annotations), np.bool_)
        self.problems: list[Problem] = []

    def note(self, kind: Kind, where: NDArray[np.bool_]) -> None:
        """Record `kind` for each kept annotation that `where` (M,) marks."""
        self.problems += [self._problem(kind, row) for row in np.flatnonzero(where & self.kept)]

    def leave_out(self, kind: Kind, where: NDArray[np.bool_]) -> None:
        self.note(kind, where)
        self.kept &= ~where

    def reject(self, complaints: Iterable[tuple[Any, str]]) -> None:
        """Stop at the first invalid annotation, or skip them all, as the settings say."""
        for row, complaint in sorted(complaints):
            problem = self._problem(Kind.INVALID, row, complaint)
            if self._stop:
                raise InputError(
                    f"{self._file}: {problem.place}: {complaint}. Correct it, or set "
                    'objects.invalid = "skip" to leave invalid annotations out.'
                )
            if self.kept[row]:
                self.problems.append(problem)
                self.kept[row] = False

    def _problem(self, kind: Kind, row: int | np.intp, detail: str = "") -> Problem:
        position = self._annotations.positions.item(row)
        return Problem(kind, position, self._annotations.ids.decode(int(row)), detail)


def refuse_if_mostly_odd(
    file: str, settings: Objects, objects: int, counts: Mapping[Kind, int]
) -> None:
    """Stop when one oddity is so common that the store would be useless without anyone noticing."""
    for kind, cause in _ODDITIES.items():
        count = counts.get(kind, 0)
        if settings.unusual == "stop" and count >= 3 and 2 * count > objects:
            raise InputError(
                f"{file}: most objects ({count:,} of {objects:,}) {cause}, "
                'or set objects.unusual = "allow" to accept the file as it is.'
            )
