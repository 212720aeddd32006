"""Read the lines of YOLO's label files, and find out what kind of lines a data set has."""

import math
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from workflow.errors import InputError
from workflow.formats.yolo.descriptions import Description

BOX = 4  # numbers
_ROWS = msgspec.json.Decoder(list[list[float]])
_NUMBERS = b"0123456789.-+eE \n"
_LINES_A_FILE = 200  # in a sample
_MOST_COSINE = 0.1  # of a corner of a rotated box, which people draw by hand too


def read_rows(text: bytes) -> list[list[float] | str]:
    """The numbers of each line of UTF-8 text; or, for a line with anything else, that word."""
    if not text.translate(None, _NUMBERS):
        try:  # Most files are JSON but for their separators, and that is read three times as fast.
            return _ROWS.decode(b"[[%s]]" % text.replace(b" ", b",").replace(b"\n", b"],["))  # type: ignore[return-value]
        except msgspec.DecodeError:
            pass
    return list(map(_read_row, text.splitlines()))


def _read_row(line: bytes) -> list[float] | str:
    numbers = []
    for word in line.split():
        try:
            numbers.append(float(word))
        except ValueError:
            numbers.append(math.nan)
        if not math.isfinite(numbers[-1]) or b"_" in word:
            return word[:40].decode(errors="replace")
    return numbers


@dataclass(frozen=True)
class LineForm:
    """What all of a data set's lines have in common, which no one line shows.

    keypoints: how many follow a box, and the values of each.
    has_scores, has_tracks: they are predictions, which end in a score, a track's id, or both.
    are_rotated: four points are a rotated box. has_polygons: some lines are masks.
    """

    keypoints: tuple[int, int]
    has_scores: bool = False
    has_tracks: bool = False
    are_rotated: bool = False
    has_polygons: bool = False

    @classmethod
    def of(cls, description: Description, sample: list[tuple[bytes, int, int]]) -> Self:
        """sample: the text of some label files, each with its image's height and width."""
        keypoints, task = description.keypoints, description.task
        lines = [
            (row[1:], line.split()[-1].isdigit(), (width, height))
            for text, height, width in sample
            for line in filter(None, text.splitlines()[:_LINES_A_FILE])
            if isinstance(row := read_rows(line)[0], list) and len(row) > BOX
        ]
        has_scores, has_tracks = _predicted(description, [line[:2] for line in lines])
        form = cls(keypoints, has_scores, has_tracks)
        shapes = [(row[: len(row) - form.extras_of(row)], size) for row, _, size in lines]
        shapes = [] if keypoints[0] else shapes
        are_rotated = task == "obb" or (not task and _are_rotated_boxes(shapes))
        has_polygons = any(len(row) > BOX for row, _ in shapes) and not are_rotated
        return cls(keypoints, has_scores, has_tracks, are_rotated, has_polygons)

    def extras_of(self, numbers: list[float]) -> int:
        """How many of the numbers after the class are a score and a track id."""
        extras = _extras(len(numbers), self.keypoints)
        return extras if extras <= self.has_scores + self.has_tracks else 0


def _extras(count: int, keypoints: tuple[int, int]) -> int:
    """How many of so many numbers after the class could be a score and a track id."""
    if shape := keypoints[0] * keypoints[1]:
        return count - BOX - shape if count - BOX - shape in (1, 2) else 0
    return 0 if count <= BOX else 2 - count % 2


def _predicted(
    description: Description, lines: list[tuple[list[float], bool]]
) -> tuple[bool, bool]:
    """Whether the lines end in scores, and whether in track ids, which count from 1.

    lines: the numbers after each one's class, and whether the last is written without a point.
    """
    ends = {
        (_extras(len(row), description.keypoints), row[-1], is_whole) for row, is_whole in lines
    }
    ids = {end for end in ends if end[0] and end[1] >= 1 and end[2]}
    scores = {end for end in ends if end[0] == 1 and 0 <= end[1] <= 1}
    if not ends or ends - ids - scores:
        return False, False
    if ends == {(2, 1, True)} and not description.keypoints[0]:  # Polygons can end in a y of 1.
        if not description.task and all(len(row) == BOX + 2 for row, _ in lines):
            raise InputError(
                f"{description.file.name}: its lines could be triangles, or boxes with a score and "
                "a track id. Write `task: segment` or `task: detect` in its YAML."
            )
        return (description.task == "detect",) * 2
    if any(extras == 2 for extras, _, _ in ends):
        return True, True
    return ends == scores, ends != scores and ends == ids


def _are_rotated_boxes(shapes: list[tuple[list[float], tuple[int, int]]]) -> bool:
    """Whether all have four points, most are rectangles, and some of those are not upright."""
    if not shapes or any(len(row) != 8 for row, _ in shapes):
        return False
    rows, sizes = zip(*shapes, strict=True)
    points = np.reshape(rows, (-1, 4, 2)).clip(-2, 2) * np.reshape(sizes, (-1, 1, 2))
    sides = np.roll(points, 1, axis=1) - points
    sides /= np.maximum(np.linalg.norm(sides, axis=2, keepdims=True), 1e-9)
    cosines = abs((sides * np.roll(sides, 1, axis=1)).sum(axis=2))
    are_rectangles = (cosines < _MOST_COSINE).all(axis=1)
    are_turned = abs(sides).min(axis=2).min(axis=1) > 0.01
    return bool(are_rectangles.mean() > 0.5 and (are_rectangles & are_turned).any())
