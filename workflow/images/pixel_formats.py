"""What a store records of each image whose pixels it holds, beside their values."""

from functools import lru_cache
from typing import Annotated, Literal, Self

import msgspec
from numpy.typing import NDArray

from workflow.images.pixels import Pixels
from workflow.store.codec import Damaged

_Dtype = Literal[
    "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "float32",
    "float64",
]  # fmt: skip


class PixelFormat(msgspec.Struct, frozen=True):
    """An entry of `images/pixel_format`: the file's dtype and bands, and the rest of `Pixels`."""

    dtype: _Dtype
    bands: Annotated[int, msgspec.Meta(ge=1)]
    black: int
    white: int
    shift: Annotated[int, msgspec.Meta(ge=0, le=56)] | None
    is_inverted: bool
    has_alpha: bool

    @classmethod
    def describing(cls, pixels: Pixels) -> Self:
        black, white = map(int, pixels.declared)
        dtype, bands = pixels.values.dtype.name, pixels.values.shape[2]
        return cls(dtype, bands, black, white, pixels.shift, pixels.is_inverted, pixels.has_alpha)  # type: ignore[arg-type]

    @staticmethod
    @lru_cache(64)
    def parse(text: str) -> "PixelFormat":
        try:
            return msgspec.json.decode(text, type=PixelFormat)
        except msgspec.DecodeError as error:
            raise Damaged(error) from None

    def of(self, stored: NDArray) -> Pixels:
        """stored: (H, W, bands), in the dtype and bands that hold all of the store's images."""
        if self.bands > stored.shape[2] or self.black >= self.white:
            raise Damaged("an entry does not fit the pixels")
        values = stored[..., : self.bands].astype(self.dtype, order="C", copy=False)
        return Pixels(
            values, (self.black, self.white), self.shift, self.is_inverted, self.has_alpha
        )
