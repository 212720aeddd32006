"""A sample's `image`, `pixels` and `planes`, and how later steps follow edits of them."""

import time
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from workflow.dataset.lazy import lazy
from workflow.dataset.samples.assignments import checked_image
from workflow.dataset.samples.sources import Source
from workflow.errors import InputError

if TYPE_CHECKING:
    from workflow.dataset.samples.composition import Composition
    from workflow.dataset.samples.rendering.planes import Planes


class SamplePixels:
    """The part of `Sample` that makes pixels."""

    height: int
    width: int
    image_id: Any
    photograph: Any
    unedited: Any
    _content: "Source | Composition"
    _source: Source

    @lazy
    def image(self) -> NDArray[np.uint8]:
        """(H, W, 3), RGB, before any normalisation."""
        image = self._render()
        if self._depth() != "plain":  # A step would follow it at a loss, unless it is edited.
            self._checksums["image"] = _checksum(image)
        return image

    @lazy
    def pixels(self) -> NDArray:
        """(H, W, bands), with the file's own bands and dtype."""
        if isinstance(self._content, Source):
            pixels = self.photograph.pixels().values
        else:
            pixels = _full_depth().render_pixels(self._content)
        self._checksums["pixels"] = _checksum(pixels)
        return pixels

    @property
    def decoded(self) -> NDArray:
        """`image` or `pixels`, whichever `planes` come from. A loader makes it ahead."""
        return self.pixels if _full_depth().planes_of(self.unedited()) else self.image

    @lazy
    def planes(self) -> NDArray[np.float32]:
        """(bands, H, W) at full depth, as `Normalise` says, or else in 0..1. Grey has three."""
        planes = np.empty((self.plane_count, self.height, self.width), np.float32)
        self.write_planes(planes)
        return planes

    @property
    def plane_count(self) -> int:
        full = _full_depth().planes_of(self._with_edited_pixels(self.unedited(), True))
        return len(full.bands) if full else 3

    def write_planes(self, planes: NDArray[np.float32]) -> None:
        """Fill the top left of C-contiguous `planes` (plane_count, at least H, at least W)."""
        unwritten, (count, height, width) = self.unwritten_planes(), planes.shape
        if count != len(unwritten.bands) or height < self.height or width < self.width:
            raise InputError(
                f"{self!r} has {len(unwritten.bands)} planes, and does not fit the shape "
                f"{planes.shape}. Give a batch's images the same bands."
            )
        unwritten.write(planes)

    def unwritten_planes(self) -> "Planes":
        """The pixels and the scaling that `planes` are made from.

        New pixels are not kept, so that the next ones reuse their memory while it is in the cache.
        """
        module, state, unedited = _full_depth(), vars(self), self.unedited()
        value = self._with_edited_pixels(unedited, True)
        if full := module.planes_of(value):
            is_known = "pixels" in state and value is unedited
            return full._replace(pixels=self.pixels if is_known else module.render_pixels(value))
        if "pixels" in state and value is not unedited:
            image = value.canvas.render()
        else:
            image = self._checked_image() if "image" in state else self._render()
        return module.Planes.of_image(image, value.normalisation or module.UNIT_RANGE)

    def require_rgb(self, step: str) -> None:
        """Refuse a step that would leave out some bands, unless the data set has three chosen."""
        if self._depth() == "multiband":
            _full_depth().require_rgb(self.unedited(), step)

    def _depth(self) -> str:
        return self.photograph.depth if self._content is self._source else self.unedited().depth()

    @lazy
    def _checksums(self) -> dict[str, tuple[Any, ...]]:
        """Of `image` and `pixels` as they were made, where it matters whether they are edited."""
        return {}

    def _with_edited_pixels(self, value: "Composition", is_shared: bool) -> "Composition":
        """is_shared: do not copy them, as they will not change while the result is in use."""
        if self._may_be_edited("pixels"):
            pixels = np.array(self.pixels, copy=None if is_shared else True)
            return _full_depth().with_pixels(value, pixels)
        if self._may_be_edited("image"):
            image = self._checked_image()
            return value.with_image(image if is_shared else image.copy())
        return value

    def _may_be_edited(self, name: str) -> bool:
        if name not in self.__dict__:
            return False
        known = self._checksums.get(name)
        return known is None or known != _checksum(np.asarray(getattr(self, name)))

    def _checked_image(self) -> NDArray[np.uint8]:
        return checked_image(self.image_id, self.image, self._content.size)

    def _render(self) -> NDArray[np.uint8]:
        if isinstance(self._content, Source):
            return self.photograph.decode()
        started = time.perf_counter()
        image = self._content.canvas.render()
        vars(self)["render_seconds"] = time.perf_counter() - started
        return image


def _checksum(pixels: NDArray) -> tuple[Any, ...]:
    return pixels.shape, pixels.dtype, zlib_ng.crc32(np.ascontiguousarray(pixels).data)


@cache
def _full_depth() -> Any:
    from workflow.dataset.samples import full_depth

    return full_depth
