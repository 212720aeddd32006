"""Tell a folder's masks from its images, and pair them by name."""

import glob
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from workflow.errors import InputError
from workflow.formats.colour_maps import COLOUR_MAPS
from workflow.formats.contexts import Choices
from workflow.formats.listings import (
    Tree,
    folder_of_pattern,
    is_image,
    is_within,
    joined,
    one_split_of,
    prefix_within,
    stem_of,
    swapped,
    unpaired,
)
from workflow.formats.splits import splits_named_in
from workflow.io.files import InputFile, shared_folders
from workflow.problems import Kind, Problem
from workflow.wording import counted

_MASK_WORDS = "masks?|labels?|annotations?|annot|anno?|gt|gtfine|gtcoarse|ground_?truths?|trimaps?"
_MASK_WORDS += "|seg|segmentations?|segmentation(?:class|object)|semantic|instances?"
_MASK_FOLDER = re.compile(rf"(?:^|[\W_])(?:{_MASK_WORDS})(?:$|[\W_])", re.I)
_MASK_ENDING = re.compile(rf"[-_. ](?:{_MASK_WORDS})$", re.I)
_IMAGE_ENDING = re.compile(r"[-_. ](?:leftimg8bit|img|image|sat|rgb|raw|training|test)$")
_LAST_WORD = re.compile(r"[-_. ]+[^\W\d_][^\W_]*$")  # A number is a part of the name.
_IMAGE_FOLDERS = ("images", "JPEGImages", "imgs", "img", "leftImg8bit")

_File = tuple[str, str, int]  # its folder, name and size


@dataclass
class Pairing:
    """files, image_folder, problems: as in `Pairs`. class_list: what names the values."""

    files: list[tuple[str, int, str]] = field(default_factory=list)
    image_folder: InputFile | None = None
    problems: tuple[Problem, ...] = ()
    class_list: InputFile | None = None


def pair_masks(given: InputFile, choices: Choices, other_kind: re.Pattern[str]) -> Pairing:
    """other_kind: finds the names of the folders that hold the other kind of mask."""
    tree, top, listed = Tree(given), folder_of_pattern(given).path, Tree(given)
    if is_listed := not given.is_folder():
        is_glob = glob.has_magic(given.name) and not given.exists()
        top = top if is_glob else posixpath.dirname(top)
        listed.add(given.glob() if is_glob else [(given.path, given.measured().size)], top)
    folders = (listed if is_listed else tree).image_folders(top)
    own = [each for each in folders if _has_part(each, top, _MASK_FOLDER)] if not is_listed else []
    others = [each for each in folders if each not in own] if own else []
    own = [each for each in own if not _has_part(each, top, other_kind)] or own or folders
    if choices.images and not is_listed and choices.images.system.server == given.system.server:
        own = [each for each in own if not is_within(each, choices.images.path)] or own
    own = own if is_listed and choices.split is None else one_split_of(given.name, own, choices)
    masks = list(_files_in(listed if is_listed else tree, own))
    if not masks:
        return Pairing()
    if not is_listed and not others and any(map(_has_mask_ending, masks)):
        masks, others = list(filter(_has_mask_ending, masks)), own
    mask_top = posixpath.commonpath(own)

    if choices.images:
        image_tree, image_top = Tree(choices.images), choices.images.path
        others = image_tree.image_folders(image_top) if choices.images.is_folder() else []
    else:
        image_tree, others = tree, others or _folders_beside(tree, mask_top, is_listed)
        image_top = posixpath.commonpath(others) if others else ""
    pairing = Pairing(class_list=_class_list(tree, mask_top))
    are_together = image_tree.file(image_top).system.server == given.system.server
    taken = {file[:2] for file in masks} if are_together and set(own) & set(others) else set()
    images = [file for file in _files_in(image_tree, others) if file[:2] not in taken]
    if not images and not choices.images:
        pairing.files = [
            (joined(f, n), size, prefix_within(f, mask_top) + n) for f, n, size in masks
        ]
        return pairing

    found, strays = _pair(given, masks, images)
    if 2 * len(strays) > len(masks):
        raise InputError(
            f"{given.name}: {len(strays):,} of its {counted(len(masks), 'mask')} have no image in "
            f"{image_tree.file(image_top).name}, such as {strays[0][1]!r}. Name each mask as its "
            "image, perhaps with an ending such as _mask, and check --images."
        )
    for (folder, name, _), mask in found.items():
        pairing.files.append((joined(*mask[:2]), mask[2], prefix_within(folder, image_top) + name))
    used = {folder for folder, _, _ in found} if not is_listed else ()
    unused = (file for file in images if file not in found and file[0] in used)
    pairing.problems = unpaired(Kind.NO_IMAGE, (tree.file(joined(*f[:2])) for f in strays))
    pairing.problems += unpaired(
        Kind.NO_MASK_FILE, (image_tree.file(joined(*f[:2])) for f in unused)
    )
    pairing.image_folder = choices.images or tree.file(image_top)
    return pairing


def _has_part(folder: str, top: str, pattern: re.Pattern[str]) -> bool:
    """Whether a folder on the way from `top` has such a name, and is not one of images."""
    parts = prefix_within(folder, top).split("/")[:-1]
    return any(map(pattern.search, parts)) and parts[-1] not in _IMAGE_FOLDERS


def _has_mask_ending(file: _File) -> bool:
    return bool(_MASK_ENDING.search(stem_of(file[1])))


def _files_in(tree: Tree, folders: list[str]) -> Iterator[_File]:
    for folder in folders:
        yield from (
            (folder, name, size) for name, size in sorted(tree.files(folder)) if is_image(name)
        )


def _folders_beside(tree: Tree, masks: str, is_listed: bool) -> list[str]:
    """Those of the images, for masks in a folder such as `masks/train`."""
    words = tuple(part.lower() for part in masks.split("/")[-3:] if _MASK_FOLDER.search(part))
    places = (place for name in _IMAGE_FOLDERS for place in swapped(masks, words, name))
    return next(filter(None, map(tree.image_folders, places)), [masks] * is_listed)


def _class_list(tree: Tree, folder: str) -> InputFile | None:
    for _ in range(3):
        for file in filter(InputFile.exists, (tree.file(joined(folder, n)) for n in COLOUR_MAPS)):
            return file
        folder = posixpath.dirname(folder)
    return None


def _pair(
    given: InputFile, masks: list[_File], images: list[_File]
) -> tuple[dict[_File, _File], list[_File]]:
    """Each image's mask, and the masks that have no image."""
    by_stem: dict[str, list[_File]] = {}
    for image in images:
        for stem in {(own := stem_of(image[1]).lower()), _IMAGE_ENDING.sub("", own)}:
            by_stem.setdefault(stem, []).append(image)
    found, strays = dict[_File, _File](), []
    for mask in masks:
        stem = stem_of(mask[1]).lower()
        while stem not in by_stem and (word := _LAST_WORD.search(stem)):
            stem = stem[: word.start()]
        ranked = sorted((-_likeness(mask, each), each) for each in by_stem.get(stem, ()))
        if not ranked or ranked[0][0] > 0:
            strays.append(mask)
        elif len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            one, other = (joined(*image[:2]) for _, image in ranked[:2])
            raise InputError(
                f"{given.sibling(joined(*mask[:2])).name}: its image could be {one} or {other}. "
                "Give --images the folder of only the right one."
            )
        elif (first := found.setdefault(ranked[0][1], mask)) != mask:
            raise InputError(
                f"{given.name}: {joined(*first[:2])} and {joined(*mask[:2])} are both masks of "
                f"{ranked[0][1][1]!r}. Give the folder of one kind, or a glob such as '*_mask.png'."
            )
    return found, strays


def _likeness(mask: _File, image: _File) -> int:
    """How alike their folders and names are. It is negative if they are of different splits."""
    is_same_stem = stem_of(mask[1]) == stem_of(image[1])
    return _folder_likeness(mask[0], image[0]) + is_same_stem


@lru_cache(4096)
def _folder_likeness(one: str, other: str) -> int:
    start = shared_folders(f"{one}/", f"{other}/")
    splits = [set(splits_named_in(each[start:])) for each in (one, other)]
    if all(splits) and not splits[0] & splits[1]:
        return -2
    parts = [each.lower().split("/") for each in (one, other)]
    return 2 * (Counter(parts[0]) & Counter(parts[1])).total() + 2 * bool(splits[0] & splits[1])
