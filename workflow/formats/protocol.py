"""What an input format must do: recognise a file, cut it into pieces, and read a piece."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from workflow.formats.contexts import Choices
from workflow.formats.documents import Document
from workflow.formats.source import Source
from workflow.formats.texts import Texts
from workflow.io.files import InputFile
from workflow.kernels.masks.polygons import Polygons
from workflow.problems import Problem

MISSING = -1


class Format:
    """A piece is one annotation's outline, in the file's own bytes. Outlines are most of the input,
    so they are read last, by the worker that renders their image.

    name: for `--format`; several formats may share one. title: for messages.
    suffixes: in lower case, of the files to take from a folder.
    names_splits: a file may hold several. `cut` calls `choose_split` with `source.split`.
    states_boxes: it gives each annotation a box, so one without is noted.
    applies_exif: its coordinates are in the image as it is shown, with EXIF orientation applied.
    lists_images: False if its annotations are on the images of other files.
    is_named_by_image: a file's name is its one image's id.
    long_list: for JSON, the member that lists the annotations, or "" if the file is that list.
        Workers then share a large file: `cut` gets it with only the list's first entry, and
        `cut_entries` gets the list, a range at a time.
    """

    name = ""
    title: str
    suffixes: tuple[str, ...]
    names_splits = False
    applies_exif = False
    states_boxes = False
    lists_images = True
    is_named_by_image = False
    long_list: str | None = None

    def recognises(self, source: Source) -> bool:
        """Whether the file has this format. It should look at little more than `source.head`."""
        raise NotImplementedError

    def cut(self, source: Source) -> Document:
        """List the file's images, categories and annotations, each annotation with its piece.

        It raises InputError, naming the file, if that cannot be done.
        """
        raise NotImplementedError

    def cut_entries(self, source: Source, first: int, sample: bytes) -> Document:
        """List the annotations in a part of the long list. source: those entries, as a JSON list.

        first: the number of entries before them. sample: the list's first entry, as a JSON list.
        """
        raise NotImplementedError

    def read(self, piece: bytes, height: int, width: int) -> Any:
        """Read a piece on an image of this size, or raise a ValueError that says what is wrong.

        Returns a segmentation as COCO has it: a list of polygons in pixels, each x, y, x, y, ...;
        or an RLE's dict. A format that makes no pieces does without this method.
        """
        raise NotImplementedError

    def read_polygons(self, pieces: Texts) -> Polygons | None:
        """Read many pieces at once, for speed. Those that get no polygon here go to `read`."""
        return None


class Pairs(NamedTuple):
    """A data set of one file for each image. shared: what `cut` needs of the whole, such as the
    classes; its `repr` must tell all of it. problems: of what was found but is not listed.

    files: each one's path and size, which is MISSING if there is no such file, and the name of its
        image in `image_folder`.
    """

    files: Iterable[tuple[str, int, str]]
    image_folder: InputFile | None
    shared: Any
    problems: tuple[Problem, ...] = ()


class FolderFormat(Format):
    """A format whose files mean something only as a folder, each with an image.

    `cut` gets `source.shared`, `source.image_name` and, if there is a folder of images,
    `source.header`. A missing file is read as an empty one.
    descriptions: the suffixes of the files that describe a data set, and may be given in its place.
    extras: the names of the files of other formats' suffixes that its tools leave in the folder.
    """

    suffixes = ()
    descriptions: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()

    def recognises(self, source: Source) -> bool:
        return False

    def list_pairs(self, given: InputFile, choices: Choices) -> Pairs | None:
        """List the data set in a folder, or that a file describes; None if there is none.

        Unless `choices.format` is this one, it must be sure. It heeds `choices.split`.
        """
        raise NotImplementedError
