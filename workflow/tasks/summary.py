"""What `run` returns."""

from dataclasses import dataclass, field
from typing import Self

from workflow.store.description import describe_contents, describe_size
from workflow.store.manifest import Manifest
from workflow.wording import counted


@dataclass(frozen=True)
class Summary:
    """problems: the number of objects of each kind that was left out or noted. size: in bytes.

    devices: how many images this run rendered on each kind of device, such as {"CPU": 5000}.
    written: False if the store already held this job's result, and nothing was done.
    """

    store: str
    images: int
    objects: int
    rois: int
    mask_targets: int
    problems: dict[str, int]
    devices: dict[str, int]
    size: int
    seconds: float
    written: bool
    _contents: list[str] = field(repr=False)

    @classmethod
    def of(
        cls,
        store: str,
        manifest: Manifest,
        devices: dict[str, int],
        seconds: float,
        written: bool,
        notes: list[str],
    ) -> Self:
        counts = manifest.counts
        problems = {kind.value: count for kind, count in counts.problems.items()}
        return cls(
            store, counts.images, counts.objects, counts.rois, counts.mask_targets, problems,
            dict(sorted(devices.items())), manifest.size, seconds, written,
            describe_contents(manifest) + notes,
        )  # fmt: skip

    def __str__(self) -> str:
        size = describe_size(self.size)
        if self.written:
            heading = f"Wrote {self.store} ({size}) in {self.seconds:.1f} s{self._on_devices()}"
        else:
            heading = (
                f"{self.store} ({size}) already holds this result, so nothing was done; "
                "--overwrite rebuilds it"
            )
        return "\n  ".join([heading, *self._contents])

    def _on_devices(self) -> str:
        shares = [
            name if len(self.devices) == 1 else f"{name} ({counted(images, 'image')})"
            for name, images in self.devices.items()
        ]
        return f" on {' and '.join(shares)}" if shares else ""
