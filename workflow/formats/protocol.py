"""What an input format must do: recognise a file, cut it into pieces, and read a piece."""

from typing import Any

from workflow.formats.documents import Document
from workflow.formats.source import Source
from workflow.formats.texts import Texts
from workflow.kernels.masks.polygons import Polygons


class Format:
    """A piece is one annotation's outline, in the file's own bytes. Outlines are most of the input,
    so they are read last, by the worker that renders their image.

    title: for messages. suffixes: in lower case, of the files to take from a folder.
    lists_images: False if its annotations are on the images of other files.
    is_named_by_image: a file's name is its one image's id.
    long_list: for JSON, the member that lists the annotations, or "" if the file is that list.
        Workers then share a large file: `cut` gets it with only the list's first entry, and
        `cut_entries` gets the list, a range at a time.
    """

    title: str
    suffixes: tuple[str, ...]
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
