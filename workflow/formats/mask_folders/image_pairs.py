"""Tell a folder's masks from its images, and pair them by name."""

import glob
import posixpath
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from workflow.errors import InputError
from workflow.formats.colour_maps import COLOUR_MAPS, read_colour_map
from workflow.formats.contexts import Choices
from workflow.formats.listings import (
    Tree,
    folder_of_pattern,
    folders_up,
    is_image,
    is_within,
    one_class_list,
    one_split_of,
    prefix_within,
    rank_of,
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


class _Files:
    """The image files in some folders, without a Python object for each."""

    def __init__(self, tree: Tree, folders: list[str], is_wanted: Callable[[_File], bool]) -> None:
        self._folders, self._names, self._rows = folders, bytearray(), array("q")
        for number, folder in enumerate(folders):
            for name, size in tree.files(folder):
                if is_image(name) and is_wanted((folder, name, size)):
                    start = len(self._names)
                    self._names += name.encode(errors="surrogatepass")
                    self._rows.extend((number, start, len(self._names), size))

    def __len__(self) -> int:
        return len(self._rows) // 4

    def __getitem__(self, row: int) -> _File:
        number, start, stop, size = self._rows[4 * row : 4 * row + 4]
        return self._folders[number], self._names[start:stop].decode(errors="surrogatepass"), size

    def __iter__(self) -> Iterator[_File]:
        return map(self.__getitem__, range(len(self)))

    def path(self, row: int) -> str:
        return posixpath.join(*self[row][:2])


@dataclass(frozen=True)
class Pairing:
    """M masks. partners: (M,), each one's row of `images`, or -1. top: the images' folder.

    image_folder: None if there are no images, and so the masks stand in for them.
    class_list: finds what names the values.
    """

    masks: _Files
    images: _Files
    partners: NDArray[np.int64]
    top: str
    image_folder: InputFile | None
    class_list: Callable[[], InputFile | None]
    problems: tuple[Problem, ...] = ()

    def pairs(self) -> Iterator[tuple[str, int, str]]:
        """As `Pairs.files`."""
        for (folder, name, size), row in zip(self.masks, self.partners, strict=True):
            if row >= 0:
                own, image, _ = self.images[row]
                yield posixpath.join(folder, name), size, prefix_within(own, self.top) + image

    def scrambled(self) -> Iterator[str]:
        """The paths of the masks that are paired, as if at random."""
        ranks = np.fromiter((rank_of(name) for _, name, _ in self.masks), np.int64)
        return (self.masks.path(row) for row in np.argsort(ranks) if self.partners[row] >= 0)


def pair_masks(given: InputFile, choices: Choices, other_kind: re.Pattern[str]) -> Pairing | None:
    """other_kind: finds the names of the folders that hold the other kind of mask."""
    tree, is_folder = Tree(given), given.is_folder()
    if is_folder:
        listed, (own, others) = tree, _sort_folders(tree, given, choices, other_kind)
    else:
        listed, own, others = *_named_files(given), []
    if is_folder or choices.split is not None:
        own = one_split_of(given.name, own, choices)
    if not own:
        return None
    masks, top = _Files(listed, own, _any), posixpath.commonpath(own)
    if is_folder and not others and any(map(_has_mask_ending, masks)):
        masks, others = _Files(listed, own, _has_mask_ending), own
    above = folders_up(top, top, 3)
    searches = [folders_up(each, top, 1) + above for each in own]
    class_list = partial(one_class_list, tree, searches, COLOUR_MAPS, read_colour_map)
    if folder := choices.images:
        others = (tree := Tree(folder)).image_folders(folder.path)
    elif others := others or _folders_beside(tree, top, not is_folder):
        folder = tree.file(posixpath.commonpath(others))
    taken = {hash(file) for file in masks} if set(own) & set(others) else set()
    images = _Files(tree, others, lambda file: hash(file) not in taken)
    if folder is None or not (images or choices.images):
        return Pairing(masks, masks, np.arange(len(masks)), top, None, class_list)

    partners = _pair(given, masks, images)
    strays = [given.sibling(masks.path(row)) for row in np.flatnonzero(partners < 0).tolist()]
    if 2 * len(strays) > len(masks):
        verb = "has" if len(strays) == 1 else "have"
        raise InputError(
            f"{given.name}: {len(strays):,} of its {counted(len(masks), 'mask')} {verb} no image "
            f"in {folder.name}, such as {min(file.base_name for file in strays)!r}. Name each mask "
            "as its image, perhaps with an ending such as _mask, and check --images."
        )
    used = {images[row][0] for row in partners if row >= 0} if is_folder else ()
    unused = (row for row in np.setdiff1d(range(len(images)), partners) if images[row][0] in used)
    problems = unpaired(Kind.NO_IMAGE, strays)
    problems += unpaired(Kind.NO_MASK_FILE, (tree.file(images.path(row)) for row in unused))
    return Pairing(masks, images, partners, folder.path, folder, class_list, problems)


def _sort_folders(
    tree: Tree, given: InputFile, choices: Choices, other_kind: re.Pattern[str]
) -> tuple[list[str], list[str]]:
    """The folders of masks, and those of images. All are of masks if no name says that it is."""
    folders, images = tree.image_folders(given.path), choices.images
    if images and images.system.server == given.system.server:
        folders = [each for each in folders if not is_within(each, images.path)] or folders
    top = posixpath.commonpath(folders) if folders else ""
    named = [each for each in folders if _has_part(each, top, _MASK_FOLDER)]
    own = [each for each in named if not _has_part(each, top, other_kind)] or named
    return own or folders, sorted(set(folders) - set(named)) if named else []


def _named_files(given: InputFile) -> tuple[Tree, list[str]]:
    """Only one file, or those that a glob matches; and their folders."""
    tree, top = Tree(given), posixpath.dirname(given.path)
    if glob.has_magic(given.name) and not given.exists():
        tree.add(given.glob(), top := folder_of_pattern(given).path)
    else:
        tree.add([(given.path, given.measured().size)], top)
    return tree, tree.image_folders(top)


def _any(file: _File) -> bool:
    return True


def _has_part(folder: str, top: str, pattern: re.Pattern[str]) -> bool:
    """Whether a folder on the way from `top` has such a name, below any folder of images."""
    parts = prefix_within(folder, top).lower().split("/")[::-1]
    images = [name.lower() for name in _IMAGE_FOLDERS]
    return any(map(pattern.search, takewhile(lambda part: part not in images, parts)))


def _stem(name: str) -> str:
    """In lower case, and without either part of `.ome.tif`."""
    return stem_of(name).lower().removesuffix(".ome")


def _has_mask_ending(file: _File) -> bool:
    return bool(_MASK_ENDING.search(_stem(file[1])))


def _folders_beside(tree: Tree, masks: str, is_listed: bool) -> list[str]:
    """Those of the images, for masks in a folder such as `masks/train`."""
    words = tuple(part.lower() for part in masks.split("/")[-3:] if _MASK_FOLDER.search(part))
    places = (place for name in _IMAGE_FOLDERS for place in swapped(masks, words, name))
    return next(filter(None, map(tree.image_folders, places)), [masks] * is_listed)


def _pair(given: InputFile, masks: _Files, images: _Files) -> NDArray[np.int64]:
    """Each mask's image (M,), or -1."""
    stems, partners = _Stems(images), np.full(len(masks), -1)
    firsts = np.full(len(images), -1)
    for number, mask in enumerate(masks):
        stem = _stem(mask[1])
        while not (rows := stems.rows(stem, mask[0])) and (word := _LAST_WORD.search(stem)):
            stem = stem[: word.start()]
        ranked = sorted((-_likeness(mask, images[row]), row) for row in rows)
        if not ranked or ranked[0][0] > 0:
            continue
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            one, other = sorted(images.path(row) for _, row in ranked[:2])
            raise InputError(
                f"{given.sibling(masks.path(number)).name}: its image could be {one} or {other}. "
                "Give --images the folder of only the right one."
            )
        if firsts[row := ranked[0][1]] >= 0:
            one, other = sorted(map(masks.path, (firsts[row], number)))
            raise InputError(
                f"{given.name}: {one} and {other} are both masks of {images[row][1]!r}. Give the "
                "folder of one kind, or a glob such as '*_mask.png'."
            )
        partners[number], firsts[row] = row, number
    return partners


class _Stems:
    """Finds images by the hashes of their names' stems, which take less memory than a dict."""

    def __init__(self, images: _Files) -> None:
        hashes, rows = array("q"), array("q")
        for row, (folder, name, _) in enumerate(images):
            for stem in {stem_of(name).lower(), (own := _stem(name)), _IMAGE_ENDING.sub("", own)}:
                hashes.extend((hash(stem), hash((stem, posixpath.basename(folder)))))
                rows.extend((row, row))
        order = np.argsort(hashes)
        self._hashes, self._rows = (np.asarray(each)[order].data for each in (hashes, rows))

    def rows(self, stem: str, folder: str) -> list[int]:
        """Those in a folder of this one's name; or, if there are none, in any."""
        for key in hash((stem, posixpath.basename(folder))), hash(stem):
            start = bisect_left(self._hashes, key)
            if rows := self._rows[start : bisect_right(self._hashes, key, start)].tolist():
                break
        return rows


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
