"""The planes that a model takes: which of a sample's bands they are, and how they are scaled."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.kernels.image.pixel_values import write_bands, write_planes


class Normalisation(NamedTuple):
    """(pixel - mean) * scale. mean, scale: float32 (N,), in the order of `channels`.

    bands: N, if it was given a value for each; else None, and N is 3.
    units: "levels" are those of `image`, from 0 to 255. "stored" are those of `pixels`. None is
        "stored" for an image that is neither grey nor RGB, and else "levels" if that is clear.
    """

    mean: NDArray[np.float32]
    scale: NDArray[np.float32]
    channels: Literal["rgb", "bgr"] = "rgb"
    bands: int | None = None
    units: Literal["levels", "stored"] | None = None


UNIT_RANGE = Normalisation(np.zeros(3, np.float32), np.full(3, 1 / 255, np.float32))


class Planes(NamedTuple):
    """Planes before they are written. Plane k is (pixels[..., bands[k]] - mean[k]) * scale[k].

    bounds: that values are first clipped to, with NaN as the first; None to leave them, with
        NaN as the mean.
    """

    pixels: Any  # (H, W, any)
    bands: tuple[int, ...]
    mean: NDArray[np.float32]
    scale: NDArray[np.float32]
    bounds: tuple[float, float] | None = None

    @classmethod
    def of_image(cls, image: NDArray[np.uint8], how: Normalisation) -> "Planes":
        return cls(image, (2, 1, 0) if how.channels == "bgr" else (0, 1, 2), how.mean, how.scale)

    @classmethod
    def of_levels(
        cls, bands: tuple[int, ...], black: float, white: float, how: Normalisation
    ) -> "Planes":
        """With black..white scaled to 0..255 first, and not rounded."""
        step = (white - black) / 255
        mean, scale = (
            np.resize(each, len(bands)) for each in (black + how.mean * step, how.scale / step)
        )
        return cls(None, bands, mean, scale, (min(black, white), max(black, white)))

    def write(self, planes: NDArray[np.float32]) -> None:
        """Fill the top left of C-contiguous `planes` (len(bands), at least H, at least W)."""
        pixels, is_rgb = np.asarray(self.pixels), self.bands in ((0, 1, 2), (2, 1, 0))
        if is_rgb and self.bounds is None and pixels.dtype == np.uint8 and pixels.shape[2] == 3:
            write_planes(pixels, self.mean, self.scale, self.bands[0] == 2, planes)
        else:
            write_bands(pixels, self.bands, self.mean, self.scale, self.bounds, planes)
