"""What a store says about itself: the job that owns it, and what each partition holds."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

import google_crc32c
import msgspec

from workflow.ids import Id
from workflow.problems import Kind
from workflow.store.layout import Layout
from workflow.store.statistics import Statistics

FORMAT_VERSION = 1

OWN_FOLDER = "_workflow"
OWNER_KEY = f"{OWN_FOLDER}/job.json"
RECORDS = f"{OWN_FOLDER}/records"
COMMIT_KEY = "zarr.json"
MANIFEST_ATTRIBUTE = "mask_workflow"


def record_key(partition: int) -> str:
    return f"{RECORDS}/{partition}.json"


class Input(msgspec.Struct, frozen=True):
    name: str
    sha256: str


class Job(msgspec.Struct, frozen=True):
    """All that decides a store's content. settings: by dotted key. images: their folders."""

    format_version: int
    inputs: list[Input]
    settings: dict[str, Any]
    images: list[str]

    @property
    def id(self) -> str:
        content = [[source.sha256 for source in self.inputs], self.format_version, self.settings]
        return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()[:32]

    def differences(self, other: Self) -> list[str]:
        """How this job differs from `other`, in words."""
        found = []
        if [source.sha256 for source in self.inputs] != [source.sha256 for source in other.inputs]:
            found.append("other input files")
        ours, theirs = (
            {**job.settings, "images folder": job.images, "format": job.format_version}
            for job in (self, other)
        )
        for key in ours | theirs:
            before, now = (msgspec.json.encode(values.get(key)) for values in (ours, theirs))
            if before != now:
                found.append(f"{key} = {before.decode()}, not {now.decode()}")
        return found


class Class(msgspec.Struct, frozen=True):
    label: int
    name: str
    category_id: Id
    is_stuff: bool


class Counts(msgspec.Struct, frozen=True):
    """statistics: None if a release that gathered none wrote any of it."""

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
    size: int
    crc32c: int

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(len(content), google_crc32c.value(content))


class Record(msgspec.Struct, frozen=True):
    """Written once all of a partition's shards are on disk. rows: of each table column.

    oddities: by input file, its number of objects here and of each oddity.
    """

    job_id: str
    shards: dict[str, Shard]
    rows: dict[str, int]
    counts: Counts
    oddities: dict[str, dict[str, int]]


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
