"""Pascal VOC's XML, one file for each image."""

from typing import Any

from workflow.errors import InputError
from workflow.formats.coco.instances import Coco
from workflow.formats.documents import VOID, Document
from workflow.formats.protocol import Format
from workflow.formats.source import Source
from workflow.formats.texts import Texts
from workflow.formats.voc.voc_masks import CLASSES, add_masks, read_piece
from workflow.formats.voc.voc_objects import add_objects, as_fields, read_objects, text_of
from workflow.formats.xml_trees import Element, parse
from workflow.io.image_folder import FILE_SUFFIX
from workflow.kernels.masks.polygons import Polygons

_COCO = Coco()


class Voc(Format):
    """An image's id is its file's name without the suffix, as in VOC's ImageSets.

    A piece is a list of polygons as COCO has it, or a mask from a PNG.
    """

    name = "voc"
    title = "Pascal VOC XML"
    suffixes = (".xml",)
    states_boxes = True
    is_named_by_image = True

    def recognises(self, source: Source) -> bool:
        return source.head.startswith(b"<")

    def cut(self, source: Source) -> Document:
        root, document = parse(source), Document()
        if root.tag != "annotation":
            raise InputError(
                f"{source.name}: this is XML of <{root.tag}>, not of Pascal VOC's <annotation>. "
                "Export the annotations as VOC or COCO, or name their format with --format."
            )
        parts: dict[str, list[Element]] = {"filename": [], "size": [], "object": []}
        others: list[Element] = []
        for child in root:
            parts.get(child.tag, others).append(child)
        stem = source.file.stem
        name = next(map(text_of, parts["filename"]), None) or f"{stem}.jpg"
        name += "" if FILE_SUFFIX.search(name) else ".jpg"
        sides = {side.tag: text_of(side) for each in parts["size"][:1] for side in each}
        size = sides.get("height"), sides.get("width")
        document.add_image(stem, name, *size, metadata=as_fields(others))
        objects = read_objects(parts["object"])
        void = add_masks(document, source, stem, size, objects)
        add_objects(document, stem, [*objects, void] if void else objects)
        document.name_categories(CLASSES)
        document.categories += [VOID] * bool(void)
        return document

    def read(self, piece: bytes, height: int, width: int) -> Any:
        if piece.startswith(b"["):
            return _COCO.read(piece, height, width)
        return read_piece(piece, height, width)

    def read_polygons(self, pieces: Texts) -> Polygons:
        return _COCO.read_polygons(pieces)
