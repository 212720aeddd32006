"""Decide which class each value of a data set's semantic masks stands for."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.errors import InputError
from workflow.formats.colour_maps import MaskClass, read_colour_map
from workflow.formats.documents import VOID, Category, Role, number_repeats
from workflow.formats.mask_folders.value_runs import GREY, Regions
from workflow.ids import Id
from workflow.io.files import InputFile

BACKGROUND = -1
_VOID = limits.MAX_CLASSES + 1
_WHITES = (255, 65535)
_NEAR = 5  # A value so close to white is a stray, and no sign that white is void.
_VOC_VOID = 224 + (224 << 8) + (192 << 16)
_UNLABELLED = ("unlabeled", "unlabelled", "bg")


@dataclass(frozen=True)
class MaskClasses:
    """listed: the classes by value, if a list names them. by_colour: they are found by colour.

    has_background: else 0 is a class, as the other values are.
    white: in masks of only 0 and white, that value, which is the one class; else None.
    voids: the values that are void.
    doubts_white: nothing shows that white is void, so a mask of only 0 and white is refused.
    """

    listed: tuple[MaskClass, ...]
    by_colour: bool
    has_background: bool
    white: int | None
    voids: tuple[int, ...]
    doubts_white: bool

    @classmethod
    def of(cls, file: InputFile | None, sample: list[Regions], has_background: bool) -> Self:
        """file: the list of classes. sample: some of the masks that are not blank."""
        name, listed = (file.name, read_colour_map(file)) if file else ("", ())
        values = {value for mask in sample for value in mask.values.tolist()}
        colours = {_colour(mask, value) for mask in sample for value in mask.values.tolist()}
        known = {each.colour for each in listed} - {None}
        by_colour = any(mask.are_colours for mask in sample)
        by_colour = bool(known) and (by_colour or colours <= known | {0, _VOC_VOID})
        is_deep = max(values - set(_WHITES), default=0) > 255 or len(listed) > 255
        voids = (-1, 65535) if is_deep else (-1, *_WHITES)
        may_be_class = not (by_colour or is_deep or any(each.is_void for each in listed))
        white, doubts_white = _white_of(sample, len(listed)) if may_be_class else (None, False)
        has_zero = any(each.is_background for each in listed) or not has_background
        if listed and not (by_colour or has_zero or listed[0].is_void or _is_unlabelled(listed[0])):
            if name.lower().endswith(".csv") and not known:
                raise InputError(
                    f"{name}: it calls the value 0 {listed[0].name!r}. Call it `background`; or, "
                    'if it is a class, set masks.unlabelled = "ignore".'
                )
            if (1 if white else max(values - set(voids), default=0)) != len(listed):
                raise InputError(
                    f"{name}: a mask's 0 could be background, or {listed[0].name!r}. Add a first "
                    'line `background`; or, if 0 is that class, set masks.unlabelled = "ignore".'
                )
            listed = (MaskClass("background", None), *listed)
        return cls(listed, by_colour, has_background, white, voids, doubts_white)

    def keys(self, name: str, regions: Regions) -> NDArray[np.int64]:
        """For each run (R,) of the mask `name`, its class's id, BACKGROUND or void's key."""
        values, inverse = np.unique(regions.values, return_inverse=True)
        if self.doubts_white and not regions.are_colours and (white := _only_white(values)):
            raise InputError(
                f"{name}: it is black and white, and {white} could be a class or void, "
                f"as the data set has other classes. {_white_remedy(white)}."
            )
        try:
            return np.array([self._key(regions, value) for value in values.tolist()])[inverse]
        except LookupError as error:
            raise InputError(f"{name}: {error.args[0]}.") from None

    def categories(self, keys: list[int]) -> tuple[list[Category], list[Id]]:
        """The categories for a mask with these keys, and each key's."""
        ids: list[Id] = [VOID.name if key == _VOID else key for key in keys]
        if self.listed:
            return self._listed_categories, ids
        highest = max((key for key in keys if key != _VOID), default=1)
        return _numbered(int(self.has_background), highest), ids

    def _key(self, regions: Regions, value: int) -> int:
        number = self._line_of(_colour(regions, value)) if self.by_colour else value
        if number is None or (self.by_colour and number == _VOID):
            return _VOID if number else BACKGROUND
        if regions.are_colours and not self.by_colour:
            raise LookupError(
                "its values are colours, and nothing says which class each is. Put a labelmap.txt "
                "or a class_dict.csv beside the folder of masks"
            )
        if self.white and value:
            if value != self.white:
                raise LookupError(
                    f"it has the value {value}, but most masks are black and white, so "
                    f"{self.white} could be a class or void. {_white_remedy(self.white)}"
                )
            number = 1
        elif not self.by_colour and value in self.voids:
            return _VOID
        if not self.listed:
            if number > limits.MAX_CLASSES - 1:
                raise LookupError(
                    f"its value {value:,} is too high for a class. If the values are objects, give "
                    "--format instance-masks"
                )
            if number > 255 and 255 in self.voids:  # The sample had no such value.
                raise LookupError(
                    f"it has the value {value}, but most masks stop at 255, which could be "
                    "a class or void. List the classes in a class_names.txt beside the masks"
                )
            return BACKGROUND if self.has_background and not number else number
        if number >= len(self.listed):
            raise LookupError(
                f"it has the value {value}, but only {len(self.listed)} classes are listed, from "
                "0. Correct the list beside the masks"
            )
        return self._listed_keys[number]

    def _line_of(self, colour: int) -> int | None:
        """None for black, unless that is listed."""
        if (line := self._lines.get(colour)) is not None or not colour:
            return line
        if colour == _VOC_VOID:
            return _VOID
        raise LookupError(
            f"its colour {', '.join(map(str, colour.to_bytes(3, 'little')))} is not in the list "
            "of classes beside the masks. Add it there; or, if the masks were smoothed or saved as "
            "JPEG, export them again"
        )

    @cached_property
    def _lines(self) -> dict[int | None, int]:
        return {each.colour: line for line, each in enumerate(self.listed)}

    @cached_property
    def _listed_keys(self) -> list[int]:
        def key(line: int, each: MaskClass) -> int:
            if self.has_background and (each.is_background or (not line and _is_unlabelled(each))):
                return BACKGROUND
            return _VOID if each.is_void else line

        return [key(*each) for each in enumerate(self.listed)]

    @cached_property
    def _listed_categories(self) -> list[Category]:
        lines = [key for key in self._listed_keys if key not in (BACKGROUND, _VOID)]
        classes = [Category(line, self.listed[line].name, Role.STUFF) for line in lines]
        return [*number_repeats(classes, range(len(classes))), VOID]


def _white_of(sample: list[Regions], listed: int) -> tuple[int | None, bool]:
    """Returns `white` and `doubts_white`. listed: how many classes a list names."""
    plain = [white for mask in sample if (white := _only_white(mask.values))]
    if 2 * len(plain) > len(sample):
        return (max(_WHITES, key=plain.count), False) if listed <= 2 else (None, True)
    with_classes = sum(bool(np.isin(mask.values, _WHITES).any()) for mask in sample) - len(plain)
    return None, listed <= 2 and with_classes <= len(plain)


def _only_white(values: NDArray[np.int64]) -> int | None:
    """values: (V,), distinct and rising. Returns white, if all above 0 are nearly that."""
    highest = values.item(-1)
    return highest if highest in _WHITES and values[values > 0][0] >= highest - _NEAR else None


def _white_remedy(white: int) -> str:
    return (
        f"If it is a class, save all masks with the same values. If {white} is void, list the "
        "classes in a class_names.txt beside the masks, from `background` to a last line `void`"
    )


def _is_unlabelled(first: MaskClass) -> bool:
    return first.name.lower() in _UNLABELLED


def _colour(mask: Regions, value: int) -> int:
    if mask.palette is not None:
        return mask.palette[value] if value < len(mask.palette) else 0
    return value if mask.are_colours else value % 256 * GREY


@lru_cache(256)
def _numbered(lowest: int, highest: int) -> list[Category]:
    """Every value is a class, so that labels equal values whichever of them occur."""
    return [*(_numbered_class(value) for value in range(lowest, highest + 1)), VOID]


@lru_cache(limits.MAX_CLASSES)
def _numbered_class(value: int) -> Category:
    return Category(value, str(value), Role.STUFF)
