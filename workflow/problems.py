"""What can be wrong or odd about an annotation, and how each kind is reported."""

import enum
from collections.abc import Mapping

import msgspec


class Kind(enum.StrEnum):
    INVALID = "invalid"
    NOTHING = "no_box_or_mask"
    OTHER_CLASS = "other_class"
    CROWD_DROPPED = "crowd_dropped"
    MASKLESS_DROPPED = "no_mask_dropped"
    TOO_SMALL = "too_small"
    NO_MASK = "no_mask"
    MASK_FROM_BOX = "mask_from_box"
    BOX_FROM_GEOMETRY = "box_from_geometry"
    SHORT_POLYGON = "short_polygon"
    FLAT_BOX = "flat_box"
    CROWD = "crowd"
    NORMALISED = "normalised"
    OUTSIDE = "outside_image"
    EMPTY_MASK = "empty_mask"
    BOX_DISAGREES = "box_disagrees"


LEFT_OUT = {
    Kind.INVALID: 'invalid (objects.invalid = "skip")',
    Kind.NOTHING: "with neither a usable box nor a mask",
    Kind.OTHER_CLASS: "of a class that masks.labels does not list",
    Kind.CROWD_DROPPED: 'marked crowd (objects.crowd = "drop")',
    Kind.MASKLESS_DROPPED: 'without a mask (objects.missing_mask = "drop")',
    Kind.TOO_SMALL: "with a box under objects.min_box_size",
}
NOTED = {
    Kind.NO_MASK: "without a mask: box kept, no mask target",
    Kind.MASK_FROM_BOX: "without a mask: box filled instead",
    Kind.BOX_FROM_GEOMETRY: "without a usable box: taken from the geometry",
    Kind.SHORT_POLYGON: "with a polygon of under three points, which covers nothing",
    Kind.FLAT_BOX: "with a box of no width or height: no RoI",
    Kind.CROWD: "marked crowd: no RoI",
    Kind.NORMALISED: "with all coordinates within 0..1",
    Kind.OUTSIDE: "wholly outside the image",
    Kind.EMPTY_MASK: "with a mask of no pixels",
    Kind.BOX_DISAGREES: "with a box that disagrees with the geometry",
}


class Problem(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """One finding. `position` counts from 0 in the file's list of annotations."""

    kind: Kind
    position: int
    annotation_id: int | float | str | None = None
    detail: str = ""

    @property
    def place(self) -> str:
        entry = f"annotations[{self.position}]"
        if self.annotation_id is None:
            return entry
        return f"annotation {self.annotation_id!r} ({entry})"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_counts(counts: Mapping[Kind, int]) -> list[str]:
    """A line for each kind that occurred, the objects that were left out first."""
    return [
        f"{heading}: {counted(counts[kind], 'object')} {phrase}"
        for heading, phrases in (("Left out", LEFT_OUT), ("Noted", NOTED))
        for kind, phrase in phrases.items()
        if counts.get(kind)
    ]
