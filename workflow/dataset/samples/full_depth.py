"""A transformed sample's pixels with every band and bit, where `image` has three of eight bits."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workflow.dataset.images.given_images import GivenImage
from workflow.dataset.samples.composition import Composition
from workflow.dataset.samples.rendering.canvas import Canvas, Colour
from workflow.dataset.samples.rendering.planes import UNIT_RANGE, Normalisation, Planes
from workflow.errors import InputError
from workflow.images.pixels import Pixels
from workflow.windows import Window


class _Values(NamedTuple):
    """A source that gives a file's own values in place of RGB."""

    file: Any

    def reduction(self, most: float) -> int:
        return 1

    def rgb(self, window: Window, factor: int) -> NDArray:
        return self.file.values(window)


def render_pixels(composition: Composition) -> NDArray:
    """(H, W, bands), in the files' dtype; or `image`, if that is all that a step has left."""
    canvas = composition.canvas
    if canvas.is_recoloured or len(_kinds(canvas)) > 1:
        if composition.depth() != "plain":
            raise _mixed(composition)
        return canvas.render()
    first = canvas.sources()[0]
    black, white = _range_of(first)
    values = first.described.values

    def stored(colour: Colour) -> NDArray:
        levels = np.full(values.shape[2], np.mean(colour))
        if len(levels) >= 3:
            levels[list(_shown_bands(first))] = colour
        fill = black + levels * ((white - black) / 255)
        if first.described.has_alpha:
            fill[-1] = max(black, white)
        return (fill if values.dtype.kind == "f" else np.rint(fill)).astype(values.dtype)

    return canvas.converted(_Values, stored).render()


def with_pixels(composition: Composition, pixels: NDArray) -> Composition:
    """With the caller's (H, W, bands), which keep the files' range if they have their dtype."""
    if pixels.ndim != 3 or pixels.shape[:2] != composition.size or pixels.dtype.kind not in "uif":
        height, width = composition.size
        raise composition.error(
            f"was given {pixels.dtype} pixels of the shape {pixels.shape}. Assign numbers of the "
            f"shape ({height}, {width}, bands); to change its size, use a transform."
        )
    old = composition.canvas.sources()[0].described
    declared = (0, 1) if pixels.dtype.kind == "f" else (0, np.iinfo(pixels.dtype).max)
    given = Pixels(pixels) if pixels.dtype == np.uint8 else Pixels(pixels, declared, None)
    if pixels.dtype == old.values.dtype:
        given = replace(
            old, values=pixels, has_alpha=old.has_alpha and pixels.shape[2] == old.values.shape[2]
        )
    return composition.with_source(GivenImage(given, composition.source.image_files))


def require_rgb(composition: Composition, step: str) -> None:
    """Refuse a step that would leave out some bands, unless the caller has chosen three."""
    if composition.depth() == "multiband" and not composition.source.image_files.bands:
        raise composition.error(
            f"has {composition.canvas.sources()[0].described.values.shape[2]} bands, and {step} "
            "is for RGB. Leave it out, or choose the three to train on, as in "
            "workflow.open(store, bands=(2, 1, 0))."
        )


def planes_of(composition: Composition) -> Planes | None:
    """How planes come from `render_pixels`, which is left to do; None if they come from `image`."""
    how, depth = composition.normalisation or UNIT_RANGE, composition.depth()
    if depth == "plain" and how.bands in (None, 3):
        return None
    first, is_multiband = composition.canvas.sources()[0], depth == "multiband"
    if is_multiband and how.bands == 3:
        require_rgb(composition, "a normalisation of three values")
    is_stored = how.units == "stored" or (is_multiband and how.units is None and how.bands != 3)
    if how.units is None and depth == "deep":
        _require_clear_units(composition, how, first)
    if how is UNIT_RANGE or not is_stored:
        if not is_multiband and len(_kinds(composition.canvas)) > 1:
            return None
        composition.source.image_files.require_range(first.described)
    bands = tuple(range(first.described.values.shape[2]))
    if how.bands == 3 or (how.bands is None and not is_multiband and not is_stored):
        bands = _shown_bands(first)
    if how.bands not in (None, len(bands)):
        raise composition.error(
            f"has {len(bands)} bands, but is normalised as {how.bands}. Give Normalise a value for "
            "each band, or one for all."
        )
    if how.channels == "bgr" and len(bands) != 3:
        raise composition.error(
            f'has {len(bands)} bands, and channels="bgr" is for three. Leave it out of Normalise.'
        )
    bands = bands[::-1] if how.channels == "bgr" else bands
    if is_stored and how is not UNIT_RANGE:
        return Planes(
            None, bands, np.resize(how.mean, len(bands)), np.resize(how.scale, len(bands))
        )
    black, white = _range_of(first)
    return Planes.of_levels(bands, black, white, how)


def _require_clear_units(composition: Composition, how: Normalisation, source: Any) -> None:
    """Refuse a mean that suits both 8-bit levels and a deep image's own values.

    Three means for integers are taken as levels, such as ImageNet's.
    """
    dtype, (low, high) = source.described.values.dtype, sorted(_range_of(source))
    is_within = how.mean.any() and low <= how.mean.min() and how.mean.max() <= high
    if is_within and (dtype.kind == "f" or how.bands is None):
        raise composition.error(
            f"has {dtype} pixels, so the mean {how.mean[0]:g} could be one of their own values or "
            'a level from 0 to 255. Give Normalise units="stored" or units="levels".'
        )


def _range_of(source: Any) -> tuple[float, float]:
    return source.files.range_of(source.described) if source.files else (0, 255)


def _shown_bands(source: Any) -> tuple[int, ...]:
    """Those that are red, green and blue in `image`."""
    count = source.described.values.shape[2]
    chosen = source.files and count > 1 and source.files.bands_of(source.described)
    return tuple(chosen) if chosen else (0, 1, 2) if count >= 3 else (0, 0, 0)


def _kinds(canvas: Canvas) -> set[tuple[Any, ...]]:
    described = [source.described for source in canvas.sources()]
    return {(e.values.dtype.name, e.values.shape[2], e.declared, e.is_inverted) for e in described}


def _mixed(composition: Composition) -> InputError:
    kinds = sorted(
        f"{bands} bands of {dtype} in {ends}"
        for dtype, bands, ends, _ in _kinds(composition.canvas)
    )
    return composition.error(
        f"is mixed from images with {' and '.join(kinds)}. Mix only images that are alike."
    )
