"""What a store says about itself: the job that owns it, and what each partition holds."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest
from typing import Annotated, Any, Self

import msgspec

from workflow.config import Config
from workflow.ids import Id
from workflow.io.locations import are_same_folders, find_folder
from workflow.problems import Kind
from workflow.store.layout import Layout
from workflow.store.stored_counts import Statistics

FORMAT_VERSION = 2

OWN_FOLDER = "_workflow"
OWNER_KEY = f"{OWN_FOLDER}/job.json"
RECORDS = f"{OWN_FOLDER}/records"
STAGING = f"{OWN_FOLDER}/staging"
LAYOUT_KEY = f"{OWN_FOLDER}/layout.json"
GROUPS = ("images", "input", "masks", "objects", "rois")
COMMIT_KEY = "zarr.json"
MANIFEST_ATTRIBUTE = "mask_workflow"
UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


def record_key(partition: int) -> str:
    return f"{RECORDS}/{partition}.json"


class Input(msgspec.Struct, frozen=True):
    name: str
    sha256: str


class Job(msgspec.Struct, frozen=True):
    """All that decides a store's content. settings: by dotted key.

    images: their folders. relative_images: the path to each from the store, if both are local.
    """

    format_version: int
    inputs: list[Input]
    settings: dict[str, Any]
    images: list[str]
    relative_images: tuple[str | None, ...] = ()

    @property
    def id(self) -> str:
        content = [[source.sha256 for source in self.inputs], self.format_version, self.settings]
        return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()[:32]

    def image_folders(self, store: str) -> list[str]:
        """Where the images are for the store at `store`, which may have moved with them."""
        pairs = zip_longest(self.images, self.relative_images[: len(self.images)])
        return [find_folder(str(folder), store, relative) for folder, relative in pairs]

    def differences(self, other: Self, store: str) -> list[str]:
        """How this job, of the store at `store`, differs from `other`. Formats do not count."""
        found = []
        if [source.sha256 for source in self.inputs] != [source.sha256 for source in other.inputs]:
            found.append("other input files")
        # A setting that an earlier release lacked had its default.
        ours, theirs = (Config().flat() | job.settings for job in (self, other))
        if "masks.z_order" not in self.settings:  # That release read no format with an order.
            ours["masks.z_order"] = theirs["masks.z_order"]
        if self.images != other.images and not are_same_folders(
            self.image_folders(store), other.images
        ):
            ours["images folder"], theirs["images folder"] = self.images, other.images
        for key in ours | theirs:
            before, now = (msgspec.json.encode(values.get(key)) for values in (ours, theirs))
            if before != now:
                found.append(f"{key} = {before.decode()}, not {now.decode()}")
        return found


class Class(msgspec.Struct, frozen=True, omit_defaults=True):
    """fields: a JSON object of those that have no place here. As text, it costs `open` nothing."""

    label: int
    name: str
    category_id: Id
    is_stuff: bool
    fields: str = ""


class Counts(msgspec.Struct, frozen=True):
    """statistics: None in a store that was written before they were gathered."""

    images: int
    objects: int
    rois: int
    mask_targets: int
    problems: dict[Kind, int]
    statistics: Statistics | None = None

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        sums: Counter[str] = Counter()
        problems: Counter[Kind] = Counter()
        gathered = []
        for part in parts:
            values = msgspec.structs.asdict(part)
            problems.update(values.pop("problems"))
            gathered.append(values.pop("statistics"))
            sums.update(values)
        statistics = None if None in gathered else Statistics.total(gathered)
        return cls(**sums, problems=dict(sorted(problems.items())), statistics=statistics)


class Omissions(msgspec.Struct, frozen=True):
    """What the input lacks or the store leaves out, other than annotations."""

    empty_images: int
    unchosen_images: int
    proposals: int
    images_without_proposals: int


class Shard(msgspec.Struct, frozen=True, array_like=True):
    size: _Count
    checksum: int


class Record(msgspec.Struct, frozen=True):
    """Written once all of a partition's shards are on disk. rows: of each table column.

    tally: by input file, its number of objects here, and of each suspicious kind.
    """

    job_id: str
    shards: dict[str, Shard]
    rows: dict[str, _Count]
    counts: Counts
    tally: dict[str, dict[str, int]] = msgspec.field(name="oddities")


class Manifest(msgspec.Struct, frozen=True):
    """The root group's attribute, written last. size: of all shards, in bytes."""

    format_version: int
    written_by: str
    job: Job
    classes: list[Class]
    layout: Layout
    counts: Counts
    omissions: Omissions
    size: int

    @property
    def num_classes(self) -> int:
        """One more than the highest label, so background counts where there is one."""
        has_background = self.job.settings["masks.unlabelled"] == "background"
        return max((entry.label + 1 for entry in self.classes), default=int(has_background))
