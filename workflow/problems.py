"""What can be wrong or suspicious about an annotation, and how each kind is reported."""

import enum
from collections.abc import Iterable, Mapping

import msgspec

from workflow.wording import counted

_XML = (".xml", ".xml.gz")
_OF_ONE_IMAGE = (".txt", ".png", ".tif", ".tiff")  # YOLO's labels, and masks


class Kind(enum.StrEnum):
    INVALID = "invalid"
    NOTHING = "no_box_or_mask"
    OTHER_CLASS = "other_class"
    CROWD_DROPPED = "crowd_dropped"
    MASKLESS_DROPPED = "no_mask_dropped"
    TOO_SMALL = "too_small"
    LOW_SCORE = "low_score"
    NO_AREA = "no_area"
    DELETED = "deleted"
    CANCELLED = "cancelled"
    SUPERSEDED = "superseded"
    PREDICTION = "prediction"
    UNANNOTATED = "unannotated_task"
    STUFF_OTHER = "stuff_other"
    REPLACED = "replaced_by_results"
    REPEATED = "repeated"
    REPEATED_LINE = "repeated_line"
    OVERRULED = "replaced_by_later_file"
    NO_MASK = "no_mask"
    ODD_KEYPOINTS = "odd_keypoints"
    MASK_FROM_BOX = "mask_from_box"
    BOX_FROM_GEOMETRY = "box_from_geometry"
    SHORT_POLYGON = "short_polygon"
    NUMBERED_LABEL = "numbered_label"
    SEVERAL_LABELS = "several_labels"
    ZERO_BASED = "zero_based"
    FLAT_BOX = "flat_box"
    CROWD = "crowd"
    NORMALISED = "normalised"
    OUTSIDE = "outside_image"
    EMPTY_MASK = "empty_mask"
    BOX_DISAGREES = "box_disagrees"
    SAME_NAME = "same_name"
    NO_IMAGE = "no_image"
    NO_MASK_FILE = "no_mask_file"
    NO_XML_FILE = "no_xml_file"
    SIZE_FROM_HEADER = "size_from_header"
    IMAGE_MISSING = "photograph_missing"
    IMAGE_SIZE = "photograph_size"
    IMAGE_TURNED = "photograph_turned"
    DECODER_WARNING = "decoder_warning"
    NEEDS_PIXEL_RANGE = "needs_pixel_range"
    LOW_CONTRAST = "low_contrast"


LEFT_OUT = {
    Kind.INVALID: 'invalid (objects.invalid = "skip")',
    Kind.NOTHING: "with neither a usable box nor a mask",
    Kind.OTHER_CLASS: "of a class that masks.labels does not list",
    Kind.CROWD_DROPPED: 'marked crowd (objects.crowd = "drop")',
    Kind.MASKLESS_DROPPED: 'without a mask (objects.missing_mask = "drop")',
    Kind.TOO_SMALL: "with a box under objects.min_box_size",
    Kind.LOW_SCORE: "with a score under objects.min_score",
    Kind.NO_AREA: "without an area, such as lines and points",
    Kind.DELETED: "marked deleted",
    Kind.CANCELLED: "of cancelled annotations",
    Kind.SUPERSEDED: "of a task's other annotations: the ground truth, or else the latest, is used",
    Kind.PREDICTION: "of a model's predictions",
    Kind.STUFF_OTHER: "of COCO-Stuff's `other`, which covers the things",
    Kind.REPLACED: "of the file that lists the results' images",
    Kind.REPEATED: "that another file has too",
    Kind.REPEATED_LINE: "whose line repeats an earlier one",
    Kind.OVERRULED: 'replaced by a later file\'s (objects.conflict = "last")',
}
OF_TASKS = {Kind.UNANNOTATED: "without a submitted annotation, whose images are not stored"}
OF_FILES = {
    Kind.NO_IMAGE: "of labels or masks without an image",
    Kind.NO_MASK_FILE: "of images without a mask",
    Kind.NO_XML_FILE: "of VOC masks without an XML file",
}
NOTED = {
    Kind.NO_MASK: "without a mask: box kept, no mask target",
    Kind.MASK_FROM_BOX: "without a mask: box filled instead",
    Kind.BOX_FROM_GEOMETRY: "without a usable box: taken from the geometry",
    Kind.SHORT_POLYGON: "with a polygon of under three points, which covers nothing",
    Kind.ODD_KEYPOINTS: "whose keypoints are not x, y and visibility: kept among the attributes",
    Kind.NUMBERED_LABEL: "labelled like person-1 in an old LabelMe file: an instance of person",
    Kind.SEVERAL_LABELS: "with several labels: the first is the class, and all are in attributes",
    Kind.ZERO_BASED: "with a VOC box that starts at 0: its file's boxes are counted from 0",
    Kind.FLAT_BOX: "with a box of no width or height: no RoI",
    Kind.CROWD: "marked crowd: no RoI",
    Kind.NORMALISED: "with all coordinates within 0..1",
    Kind.OUTSIDE: "wholly outside the image",
    Kind.EMPTY_MASK: "with a mask of no pixels",
    Kind.BOX_DISAGREES: "with a box that disagrees with the geometry",
}
OF_NAMES = {
    Kind.SAME_NAME: 'that several classes have (masks.rename.NAME = "NAME" merges them)',
}
OF_IMAGES = {
    Kind.SIZE_FROM_HEADER: "without a declared size: taken from the image",
    Kind.IMAGE_MISSING: "whose file is missing or unreadable",
    Kind.IMAGE_SIZE: "whose file has another size than the declared one",
    Kind.IMAGE_TURNED: "whose file has its declared size only after EXIF rotation",
    Kind.DECODER_WARNING: "decoded with a warning",
    Kind.NEEDS_PIXEL_RANGE: "that cannot be loaded without images.pixel_range",
    Kind.LOW_CONTRAST: "of which almost nothing is left in 8 bits",
}


class Problem(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """One finding. `position` counts from 0 in its file's list of annotations, or of images.

    file: empty if the input is one JSON file. image_id: only of a problem with an image.
    on_image: the id of the image that an annotation is on, if there is such an image.
    """

    kind: Kind
    position: int
    annotation_id: int | float | str | None = None
    detail: str = ""
    file: str = ""
    image_id: int | float | str | None = None
    on_image: int | float | str | None = None

    @property
    def place(self) -> str:
        if self.kind in OF_NAMES:
            return "categories"
        if self.kind in OF_FILES:
            return self.file
        if (name := self.file.lower()).endswith(_OF_ONE_IMAGE):
            is_line = name.endswith(".txt") and self.image_id is None
            value = self.annotation_id
            place = f": line {self.position + 1}" * is_line + f": value {value}" * bool(value)
            return self.file + place
        is_voc = self.file.lower().endswith(_XML)
        place = f"object {self.position + 1}" if is_voc else f"annotations[{self.position}]"
        if self.image_id is not None:
            place = f"image {self.image_id!r}" + f" (images[{self.position}])" * (not is_voc)
        elif self.annotation_id is not None:
            place = f"annotation {self.annotation_id!r} ({place})"
        return f"{self.file}: {place}" if self.file else place

    def refusal(self, title: str) -> str:
        """The message with which an invalid annotation stops a run of the input `title`."""
        return (
            f"{'' if self.file else title + ': '}{self.place}: {self.detail}. Correct it, or set "
            'objects.invalid = "skip" to leave invalid annotations out.'
        )


def on_images(problems: list[Problem], ids: Iterable[int | float | str | None]) -> list[Problem]:
    """The problems with `on_image` set. ids: of each problem's image."""
    pairs = zip(problems, ids, strict=True)
    return [msgspec.structs.replace(problem, on_image=image) for problem, image in pairs]


def file_to_name(name: str, title: str) -> str:
    """`Problem.file`, for the file `name` of the input `title`."""
    return "" if name == title and not name.lower().endswith(_XML + _OF_ONE_IMAGE) else name


def describe_counts(counts: Mapping[Kind, int]) -> list[str]:
    """A line for each kind that occurred, the objects that were left out first."""
    groups = (
        ("Left out", "object", LEFT_OUT),
        ("Left out", "task", OF_TASKS),
        ("Left out", "file", OF_FILES),
        ("Noted", "object", NOTED),
        ("Noted", "name", OF_NAMES),
        ("Noted", "image", OF_IMAGES),
    )
    return [
        f"{heading}: {counted(counts[kind], noun)} {phrase}"
        for heading, noun, phrases in groups
        for kind, phrase in phrases.items()
        if counts.get(kind)
    ]
