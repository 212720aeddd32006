"""Find a YOLO data set's description, the images of one split, and each image's label file."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from workflow.errors import InputError
from workflow.formats.contexts import Choices
from workflow.formats.listings import (
    Tree,
    folders_up,
    is_image,
    is_within,
    joined,
    one_class_list,
    one_split_of,
    prefix_within,
    stem_of,
    swapped,
)
from workflow.formats.protocol import MISSING
from workflow.formats.source import Source
from workflow.formats.splits import choose_split, plain_split, splits_named_in
from workflow.formats.yolo.descriptions import SPLITS, Description, read_description, stale_places
from workflow.io.files import InputFile

YAML = (".yaml", ".yml")
_IMAGES = ("images", "jpegimages")
_NAME_LISTS = (
    "classes.txt",
    "obj.names",
    "classes.names",
    "_darknet.labels",
    "*.names",
    "*classes.txt",
)
_NO_LABELS = ("readme", "classes.txt", "license", *(f"{split}.txt" for split in SPLITS))

# For each folder, the names of its images that are meant; None for all.
Images = dict[str, list[str] | None]


@dataclass
class Unpaired:
    """labels: the paths of those without an image. folders: of images, none with a label file."""

    labels: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    """images: by folder. labels: the folder of each of those folders' label files.

    top: the folder from which the images are named. image_folder: where that is now.
    own: the folder that was given, or that of the file.
    """

    description: Description
    tree: Tree
    image_tree: Tree
    images: Images
    labels: dict[str, str]
    top: str
    image_folder: InputFile
    own: str = ""

    def pairs(self, unpaired: Unpaired | None = None) -> Iterator[tuple[str, int, str]]:
        """Each image's label file, as `Pairs.files`. unpaired: is filled in on the way."""
        for folder, listed in self.images.items():
            start, prefix = posixpath.join(self.labels[folder], ""), prefix_within(folder, self.top)
            sizes = dict(_label_files(self.tree, self.labels[folder]))
            spellings = {name.lower(): name for name in sizes if name != name.lower()}
            used = set()
            for image in self.image_tree.images(folder) if listed is None else listed:
                if (name := f"{stem_of(image)}.txt") not in sizes:
                    other = spellings.get(name.lower(), name.lower())
                    name = other if other in sizes else name
                used.add(name)
                yield start + name, sizes.get(name, MISSING), prefix + image
            if unpaired and used.isdisjoint(sizes):
                unpaired.folders.append(folder)
            if unpaired and listed is None:
                unpaired.labels += _strays(start, (e for e in sizes.items() if e[0] not in used))
        if unpaired:
            for folder in self._folders_without_images(bool(unpaired.folders)):
                files = _label_files(self.tree, folder)
                unpaired.labels += _strays(posixpath.join(folder, ""), files)

    def _folders_without_images(self, is_label_missing: bool) -> Iterator[str]:
        """The other folders in the chosen split's trees of labels, for which there are no images.

        is_label_missing: a folder may be misnamed, so it is worth listing other splits' too.
        """
        tree, paired = self.tree, set(self.labels.values())
        are_apart = tree is not self.image_tree
        given = next(swapped(self.own, _IMAGES, "labels"), self.own)
        splits = {_splits_of(folder) for folder in paired}
        folders = paired if are_apart else paired - self.images.keys()
        tops = {_top_of_labels(folder, given, is_label_missing) for folder in folders}
        for top in sorted(tops):
            is_there = tree.file(top).is_folder()
            above = top if is_there else posixpath.dirname(top)
            for folder in tree.folders(above):
                is_of_labels = is_there or "label" in folder[len(above) :].lower()
                if not is_of_labels or folder in paired or _splits_of(folder) not in splits:
                    continue
                paired.add(folder)
                if not any(tree.images(_images_for(tree, folder))):
                    yield folder


def _splits_of(folder: str) -> tuple[str, ...]:
    """Those that its path names. Repeats count, as the data set may lie in a folder `test`."""
    return tuple(split for part in folder.split("/") for split in splits_named_in(part))


def _top_of_labels(folder: str, given: str, has_all_splits: bool) -> str:
    """The `labels` that a folder is in, or its split's folder there; or `given`, if deeper."""
    upward = folders_up(folder, "", 0)
    top = next((each for each in upward if posixpath.basename(each).lower() == "labels"), given)
    if is_within(folder, given) and is_within(given, top):
        top = given
    splits = (e for e in upward[::-1] if is_within(e, top) and splits_named_in(e[len(top) :]))
    return top if has_all_splits else next(splits, top)


def _strays(start: str, files: Iterable[tuple[str, int]]) -> list[str]:
    """The paths of those of these text files that may hold labels."""
    return [
        start + name for name, size in files if size and not name.lower().startswith(_NO_LABELS)
    ]


def find_layout(given: InputFile, choices: Choices) -> Layout | None:
    """None if there are no images, and nothing says that there should be."""
    tree, inside = Tree(given), None
    if given.path.lower().endswith(YAML):
        if (description := read_description(given)) is None:
            raise InputError(
                f"{given.name}: this YAML has neither names nor nc. Give a YOLO data set's file."
            )
    elif given.is_folder():
        description = _description_in(tree, inside := given.path)
    elif given.measured().path.lower().endswith(".data"):  # Darknet's, whose paths are stale
        description = _description_in(tree, inside := posixpath.dirname(given.path))
    elif _lists_images(given):
        description = Description(given, splits={stem_of(given.base_name): [given.base_name]})
    else:
        raise InputError(f"{given.name}: give a YOLO data set's YAML, folder or list of images.")
    own = inside if inside is not None else posixpath.dirname(given.path)
    images = _described_images(tree, description, choices, inside) if description else {}
    if not images and choices.images and not tree.image_folders(own):
        layout = _with_images_apart(tree, own, choices, choices.images)
    else:
        if not images and (inside is not None or not (description and description.splits)):
            folders = tree.image_folders(own) or tree.image_folders(_images_for(tree, own))
            images = dict.fromkeys(one_split_of(given.name, folders, choices))
        layout = _with_own_images(tree, images, choices.images) if images else None
    if layout is None and description:
        entries = ", ".join(repr(e) for each in description.splits.values() for e in each)
        raise InputError(
            f"{description.file.name}: there are no images at {entries or 'its side'}. Correct its "
            "path, or give --images."
        )
    if layout is None:
        return None
    description = description or _description_above(tree, own) or layout.description
    return replace(layout, own=own, description=_with_names(description, tree, own, layout))


def _with_own_images(tree: Tree, images: Images, given: InputFile | None) -> Layout:
    """given: `--images`, which holds these images, or else is where they are now."""
    top = posixpath.commonpath(list(images)) if len(set(map(posixpath.isabs, images))) == 1 else ""
    if given and given.system.server == tree.file(top).system.server and is_within(top, given.path):
        top = given.path
    labels = {folder: _labels_for(tree, folder) for folder in images}
    return Layout(
        Description(tree.file(top)), tree, tree, images, labels, top, given or tree.file(top)
    )


def _with_images_apart(tree: Tree, own: str, choices: Choices, given: InputFile) -> Layout | None:
    """The labels in the folder `own`, for the images in the same places below `given`."""
    image_tree, top = Tree(given), given.path
    if tree.file(joined(own, "labels")).is_folder():
        own = joined(own, "labels")
    if not (folders := one_split_of(given.name, image_tree.image_folders(top), choices)):
        return None
    labels = {folder: joined(own, prefix_within(folder, top)) for folder in folders}
    images: Images = dict.fromkeys(folders)
    return Layout(Description(given), tree, image_tree, images, labels, top, given)


def _labels_for(tree: Tree, images: str) -> str:
    """The last `images` turns into `labels`. Darknet's are beside the images."""
    places = list(swapped(images, _IMAGES, "labels"))
    has_own = any(_label_files(tree, images))
    default = images if has_own or not places else places[0]
    return next((place for place in places if any(tree.files(place))), default)


def _images_for(tree: Tree, labels: str) -> str:
    places = swapped(labels, ("labels",), "images")
    return next((place for place in places if tree.file(place).is_folder()), labels)


def _description_in(tree: Tree, top: str) -> Description | None:
    """The uppermost YAML of a data set; or else one made up of Darknet's lists of images."""
    lists = tuple(f"{split}.txt" for split in SPLITS)
    found: dict[int, list[InputFile]] = defaultdict(list)
    for folder in tree.folders(top):
        for name, size in tree.files(folder):
            if name.lower().endswith(YAML) or name.lower() in lists:
                found[len(f"/{folder}".rstrip("/").split("/"))].append(
                    tree.file(joined(folder, name), size)
                )
    for _, files in sorted(found.items()):
        yamls = (file for file in files if file.path.lower().endswith(YAML))
        if len(described := list(filter(None, map(read_description, yamls)))) > 1:
            names = ", ".join(sorted(each.file.name for each in described))
            raise InputError(f"{tree.file(top).name}: it has several data sets: {names}. Give one.")
        if described:
            return described[0]
        files = [file for file in files if _lists_images(file)]
        if len({posixpath.dirname(file.path) for file in files}) == 1:
            splits = {stem_of(file.base_name): [file.base_name] for file in files}
            return Description(files[0], splits=splits)
    return None


def _lists_images(file: InputFile) -> bool:
    return file.path.lower().endswith(".txt") and is_image(Source(file).text().rstrip())


def _description_above(tree: Tree, folder: str) -> Description | None:
    """That of a data set of which the folder is a part."""
    images, above = _images_for(tree, folder), folder
    for _ in range(2):
        above = posixpath.dirname(above)
        names = ("data.yaml", "dataset.yaml", f"{posixpath.basename(above)}.yaml")
        for file in filter(InputFile.exists, (tree.file(joined(above, name)) for name in names)):
            if found := read_description(file):
                places = (p for e in chain(*found.splits.values()) for p in found.places(e, None))
                if any(is_within(place, images) for place in places):
                    return found
    return None


def _with_names(description: Description, tree: Tree, own: str, layout: Layout) -> Description:
    """With the classes of Darknet's list, if it has none."""
    if description.names is not None:
        return description
    tree.folders(own)  # Once it is listed, a list of any name is found.
    labelled = (each for each in layout.labels.values() if any(_label_files(tree, each)))
    searches = ([*folders_up(each, own, 3), own] for each in labelled)
    if (file := one_class_list(tree, searches, _NAME_LISTS, _read_names)) is None:
        return description
    return replace(description, file=file, names=_read_names(file) or None)


def _read_names(file: InputFile) -> dict[int, str]:
    return dict(enumerate(filter(None, map(str.strip, Source(file).text().splitlines()))))


def _label_files(tree: Tree, folder: str) -> Iterator[tuple[str, int]]:
    """The name and size of each text file in a folder."""
    return (each for each in tree.files(folder) if each[0].lower().endswith(".txt"))


def _described_images(
    tree: Tree, description: Description, choices: Choices, inside: str | None
) -> Images:
    """Those of the chosen split. A split that is not there at all counts for nothing."""
    found: dict[str, list[str]] = {}
    for split, entries in description.splits.items():
        places = [_first_there(tree, description.places(entry, inside)) for entry in entries]
        is_chosen = plain_split(split) == plain_split(choices.split or "")
        for entry in entries if is_chosen or choices.split is None else ():
            _require_one_place(tree, description, entry)
        if None in places and any(each is not None for each in places):
            if is_chosen or choices.split is None:
                raise InputError(
                    f"{description.file.name}: there is nothing at {entries[places.index(None)]!r}"
                    f", which its {split} lists. Correct that path."
                )
        elif places and None not in places:
            found[split] = sorted(set(map(str, places)))
    if not found:
        return {}
    root = joined(posixpath.dirname(description.file.path), description.root)
    if choices.has_subset and choices.split is None:
        return _images_at(tree, sorted(set(chain(*found.values()))), root)
    contents: dict[str, object] = dict(found)
    if choices.split is None and len(set(map(tuple, found.values()))) > 1:
        contents = {k: _summed(tree, _images_at(tree, v, root)) for k, v in found.items()}
        contents = {split: total for split, total in contents.items() if total} or contents
    chosen = choose_split(description.file.name, contents, choices.split)
    return _images_at(tree, found[str(chosen)], root)


def _require_one_place(tree: Tree, description: Description, entry: str) -> None:
    """Roboflow's ../ is one too many, so with it an entry may lead to two data sets."""
    if not entry.startswith("../"):
        return
    outer, inner = (_first_there(tree, description.exact_places(e)) for e in (entry, entry[3:]))
    if outer is not None and inner is not None and outer != inner:
        raise InputError(
            f"{description.file.name}: its {entry!r} could be {tree.file(outer).name} or, as "
            f"Roboflow means it, {tree.file(inner).name}. Write the whole path of the right one."
        )


def _first_there(tree: Tree, places: list[str]) -> str | None:
    files = map(tree.file, dict.fromkeys(places))
    return next((file.path for file in files if file.is_folder() or file.exists()), None)


def _summed(tree: Tree, images: Images) -> int:
    """A number that is equal for the same images."""
    return sum(
        hash((folder, name))
        for folder, names in images.items()
        for name in (tree.images(folder) if names is None else names)
    )


def _images_at(tree: Tree, places: list[str], root: str) -> Images:
    images: Images = {}
    for place in places:
        if (file := tree.file(place)).is_folder():
            images |= dict.fromkeys(tree.image_folders(place))
            continue
        for folder, names in _listed_images(tree, file, root).items():
            if (before := images.get(folder, [])) is not None:
                images[folder] = list(dict.fromkeys(before + names))
    return images


def _listed_images(tree: Tree, file: InputFile, root: str) -> dict[str, list[str]]:
    """Read a list of images' paths. Only ./ is relative to the list, and others may be stale."""
    written: dict[str, list[str]] = defaultdict(list)
    for line in filter(None, map(str.strip, Source(file).text().splitlines())):
        folder, name = posixpath.split(line.replace("\\", "/").replace("\0", ""))
        written[folder].append(name)
    own, found = posixpath.dirname(file.path), defaultdict[str, list[str]](list)
    for folder, names in written.items():
        starts = [own] if folder.partition("/")[0] == "." else [root, own]
        starts += [os.getcwd().replace(os.sep, "/")] * file.is_local
        places = [*(joined(start, folder) for start in starts), *stale_places(own, folder), own]
        there = (place for place in places if tree.file(joined(place, names[0])).exists())
        if (place := next(there, None)) is None:
            raise InputError(
                f"{file.name}: it lists {posixpath.join(folder, names[0])!r}, which is not there. "
                "Correct the list, or put the images in place."
            )
        found[place] += names
    return found
