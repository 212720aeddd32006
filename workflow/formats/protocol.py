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
    """

    title: str
    suffixes: tuple[str, ...]
    lists_images = True
    is_named_by_image = False

    def recognises(self, source: Source) -> bool:
        """Whether the file has this format. It should look at little more than `source.head`."""
        raise NotImplementedError

    def cut(self, source: Source) -> Document:
        """List the file's images, categories and annotations, each annotation with its piece.

        It raises InputError, naming the file, if that cannot be done.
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
