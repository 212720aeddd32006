"""Read a window of a TIFF from the tiles or strips that it touches."""

import errno
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import islice, product
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from workflow import limits
from workflow.images.pixel_cache import PixelCache
from workflow.images.pixels import Pixels, Undecodable, representative
from workflow.io.image_folder import ORIENTATION
from workflow.windows import Window, overlaps, size_of

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

# Takes the start and size of some of the file's byte ranges, and gives their bytes.
RangeReader = Callable[[list[tuple[int, int]]], Sequence[bytes]]

_MAX_SAMPLE_VALUE, _SENSOR_MAXIMA = 281, (2**10 - 1, 2**12 - 1, 2**14 - 1)
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _YCBCR = 0, 1, 2, 3, 6
_UNCOMPRESSED, _LZW, _JPEG, _LERC = 1, 5, 7, 34887
_MOST_PAGES = 1024
_MOST_BYTES = 16 * limits.MAX_PIXELS
_BYTES_AT_ONCE = 2**23  # of decoded blocks
_LEAST_ROWS = 16  # of a block. Many files have a strip for each row.
_BYTES_A_SEGMENT = 100  # of the parsed header, here and in tifffile


class Tiff:
    """The parsed header of a TIFF's image. It holds no file, and threads may share it.

    Pages of the first one's size are further bands, as microscopes save their channels.
    A segment is one tile or strip. A block is all planes of a tile, or of one or a few strips.
    size: the height and width as stored. is_readable: False for what only OpenCV converts,
    such as CMYK. is_plain: it has strips of at most 8 bits, and no band beside its colours.
    """

    dtype: np.dtype
    _empty: Pixels  # all that is known but the values
    _sensor_maximum: int  # a depth that a tag states, until it is confirmed

    def __init__(self, file: IO[bytes]) -> None:
        import tifffile

        with _explained(), tifffile.TiffFile(file, name="image", offset=0) as tiff:
            pages, self.file_bytes = _pages_of_image(tiff), tiff.filehandle.size
            page = pages[0]
            self.size = int(page.imagelength), int(page.imagewidth)
            self.orientation = int(page.tags.valueof(ORIENTATION, 1))
            self.nbytes = _BYTES_A_SEGMENT * len(page.dataoffsets) * len(pages)
            end = max(np.add(each.dataoffsets, each.databytecounts).max() for each in pages)
            if end > self.file_bytes and page.compression != _UNCOMPRESSED:
                raise Undecodable("its end is missing")  # A codec may fill it in.
            self.is_readable, self.is_plain = _is_readable(page), True
            if self.is_readable:
                self._describe_values(page, len(pages))
                self._describe_segments(pages, tiff.byteorder)
                self.is_plain &= not page.is_tiled

    @property
    def blank(self) -> Pixels:
        """No pixels, but the file's dtype and bands."""
        return self._empty

    def pixels(
        self, window: Window, read: RangeReader, cache: PixelCache | None = None, *,
        is_remote: bool = False,
    ) -> Pixels:  # fmt: skip
        """The pixels of a window, as stored, in a new array. cache: for decoded blocks."""
        if most := self._sensor_maximum:
            # The tag often holds one image's greatest value, which is not a depth.
            sample = representative(lambda part: self._values(part, read, None, False), *self.size)
            if Pixels(sample).colours.max() <= most:
                self._empty = replace(self._empty, declared=(0, most), shift=most.bit_length() - 8)
            self._sensor_maximum = 0
        return replace(self._empty, values=self._values(window, read, cache, is_remote))

    def _describe_values(self, page: "TiffPage", pages: int) -> None:
        bits, is_inverted = page.bitspersample, page.photometric == _MIN_IS_WHITE
        self._table = _lookup_table(page)
        self._sensor_maximum = 0
        if self._table is not None:
            self.dtype, self.bands = self._table.dtype, self._table.shape[1] * pages
            self._empty, self.is_plain = (
                Pixels(np.empty((0, 0, self.bands), self.dtype)),
                pages == 1,
            )
            return
        self.dtype, self.bands = np.dtype(page.dtype), page.samplesperpixel * pages
        colours = 1 if page.photometric < _RGB else 3
        self.is_plain = self.dtype == np.uint8 and self.bands == colours
        values = np.empty((0, 0, self.bands), self.dtype)
        if self.dtype.kind == "f":
            self._empty = Pixels(values, (0, 1), None, is_inverted)
        elif self.dtype.kind == "i":
            ends = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
            self._empty = Pixels(values, ends, None, is_inverted)
        elif self.dtype.kind == "u":
            shift = None if bits == 16 and page.photometric == _RGB else bits - 8
            self._empty = Pixels(values, (0, 2**bits - 1), shift, is_inverted)
            most = int(np.max(page.tags.valueof(_MAX_SAMPLE_VALUE, 0)))
            self._sensor_maximum = most if most in _SENSOR_MAXIMA and most < 2**bits else 0
        else:
            raise Undecodable(f"its values are {self.dtype}")
        # Libraries call any fourth band alpha unless told otherwise, but a deep one is data.
        if self.dtype == np.uint8 and self.bands == colours + 1 and any(page.extrasamples):
            self._empty = replace(self._empty, has_alpha=True)

    def _describe_segments(self, pages: list["TiffPage"], byte_order: Any) -> None:
        page = pages[0]
        planes, _, height, width, samples = page.shaped
        rows = page.tilelength if page.is_tiled else min(page.rowsperstrip, height)
        self._shape = rows, page.tilewidth or width
        self._require_fitting(*self._shape)
        self._across = -(-width // self._shape[1])
        count = -(-height // rows) * self._across
        listed = [np.array([each.dataoffsets, each.databytecounts], np.int64).T for each in pages]
        if min(map(len, listed)) < planes * count:
            raise Undecodable("some of its tiles or strips are not listed")
        self._segments = np.vstack([each[: planes * count] for each in listed]).reshape(
            -1, count, 2
        )
        self._planes_a_page = planes
        self._tables = [{"jpegtables": p.jpegtables, "jpegheader": p.jpegheader} for p in pages]
        self._samples, self._stored = samples, np.dtype(page.dtype)
        # Any row of an uncompressed strip can be read alone, and a strip may be the whole image.
        self._raw: np.dtype | None = None
        is_raw = page.compression == page.predictor == page.fillorder == 1 and not page.is_tiled
        if is_raw and page.bitspersample == 8 * self._stored.itemsize and self._segments.all():
            self._raw, self._shape = self._stored.newbyteorder(byte_order), (1, width)
            size = width * samples * self._stored.itemsize
            strip, row = np.divmod(np.arange(height), rows)
            starts = self._segments[:, strip, 0] + row * size
            if starts.max() + size > self.file_bytes:
                raise Undecodable("its end is missing")
            self._segments = np.stack([starts, np.full_like(starts, size)], axis=2)
        self._segments[..., 1] = self._segments[..., 1].clip(0, self.file_bytes)
        self._segments[self._segments[..., 0] == 0] = 0
        self.nbytes += self._segments.nbytes
        self._stacked = 1 if page.is_tiled else max(_LEAST_ROWS // self._shape[0], 1)
        self._block = self._stacked * self._shape[0], self._shape[1]
        self._is_lzw = page.compression == _LZW and page.fillorder == 1
        if self._is_lzw:  # It is decompressed here, and tifffile does the rest.
            page.compression = _UNCOMPRESSED
        self._decode: Callable[..., Any] = page.decode
        self._no_data = page.nodata
        self._has_validity = page.compression == _LERC and self._stored.kind == "f"

    def _require_fitting(self, height: int, width: int) -> None:
        size = height * width * self.bands * self.dtype.itemsize
        if height * width > limits.MAX_PIXELS or size > _MOST_BYTES:
            raise Undecodable(f"{height} x {width} x {self.bands} values are too many")

    def _values(
        self, window: Window, read: RangeReader, cache: PixelCache | None, is_remote: bool
    ) -> NDArray:
        rows, columns = window
        self._require_fitting(*size_of(window))
        values = np.empty((*size_of(window), self.bands), self.dtype)
        if not values.size:
            return values
        if self._raw and not is_remote:
            self._copy_rows(window, read, values)
            return values
        down, across = overlaps(rows, self._block[0]), overlaps(columns, self._block[1])
        places = {
            y * self._across + x: ((into_y, into_x), (from_y, from_x))
            for (y, into_y, from_y), (x, into_x, from_x) in product(down, across)
        }
        block_bytes = math.prod(self._block) * values[0, 0].nbytes
        if cache:  # The next row of windows needs some of this row's blocks.
            cache.make_room(len(down) * self._across * block_bytes)
        # Neighbouring windows need the same strips, which one thread decodes for all.
        with cache.lock((self, down[0][0])) if cache and self._across == 1 else nullcontext():
            for number, block in self._blocks(list(places), read, cache, block_bytes):
                into, part = places[number]
                values[into] = block[part]
        return values

    def _blocks(
        self, numbers: list[int], read: RangeReader, cache: PixelCache | None, block_bytes: int
    ) -> Iterator[tuple[int, NDArray]]:
        missing = []
        for number in numbers:
            if cache and (block := cache.get((self, number))) is not None:
                yield number, block
            else:
                missing.append(number)
        step = max(_BYTES_AT_ONCE // block_bytes, 1)
        for start in range(0, len(missing), step):
            batch = missing[start : start + step]
            for number, block in zip(batch, self._decoded(batch, read), strict=True):
                if cache:
                    cache.keep((self, number), block, block.nbytes)
                yield number, block

    def _decoded(self, blocks: list[int], read: RangeReader) -> Iterator[NDArray]:
        """Read these blocks together, and decode each to (rows, columns, bands)."""
        planes, count, _ = self._segments.shape
        members = [range(count)[n * self._stacked : (n + 1) * self._stacked] for n in blocks]
        keys = [(plane, number) for each in members for plane in range(planes) for number in each]
        ranges = self._segments[tuple(np.transpose(keys))].tolist()
        parts = map(self._segment, keys, ranges, read(ranges))
        for each in members:
            with _explained():
                stacks = [list(islice(parts, len(each))) for _ in range(planes)]
                block = self._joined([np.vstack(s) if len(s) > 1 else s[0] for s in stacks])
            yield block

    def _segment(self, key: tuple[int, int], listed: list[int], content: bytes) -> NDArray:
        """Decode to (rows, columns, samples). key: its plane and number. listed: start and size."""
        shape = *self._shape, self._samples
        if not listed[1]:  # A sparse file leaves out empty ones.
            return np.full(shape, self._no_data, self._stored)
        if self._raw:
            return np.frombuffer(content, self._raw).reshape(shape)
        if self._is_lzw:
            content = _decompress_lzw(content, math.prod(shape) * self._stored.itemsize)
        page, plane = divmod(key[0], self._planes_a_page)
        index = plane * self._segments.shape[1] + key[1]
        values = self._decode(content, index, **self._tables[page])[0][0]
        return _with_lercs_nans(values, content) if self._has_validity else values

    def _joined(self, planes: list[NDArray]) -> NDArray:
        """(rows, columns, bands) from each plane's (rows, columns, samples)."""
        if self._table is not None:
            planes = [self._table.take(plane[..., 0], axis=0) for plane in planes]
        if len(planes) == 1:
            return planes[0]
        block = np.empty((*planes[0].shape[:2], self.bands), self.dtype)
        for band, values in enumerate(
            each for plane in planes for each in np.moveaxis(plane, 2, 0)
        ):
            block[..., band] = values
        return block

    def _copy_rows(self, window: Window, read: RangeReader, values: NDArray) -> None:
        """Fill `values` (H, W, bands) from uncompressed strips, reading no other byte."""
        pixel, width = self._samples * self._stored.itemsize, values.shape[1]
        starts = self._segments[:, window[0], 0] + window[1].start * pixel
        step = max(_BYTES_AT_ONCE // values[0].nbytes, 1)
        for top in range(0, len(values), step):
            own = starts[:, top : top + step]
            content = b"".join(read([(start, width * pixel) for start in own.ravel().tolist()]))
            with _explained():
                planes = np.frombuffer(content, self._raw).reshape(*own.shape, width, self._samples)
            values[top : top + step] = self._joined(list(planes))


def _pages_of_image(tiff: "TiffFile") -> list["TiffPage"]:
    """The first page and those of its size, without overviews, thumbnails and validity masks."""
    first, pages = tiff.pages.first, [page.aspage() for page in islice(tiff.pages, _MOST_PAGES + 1)]
    if len(pages) > _MOST_PAGES:
        raise Undecodable(f"it has over {_MOST_PAGES} pages")
    pages = [first] + [
        page
        for page in pages[1:]
        if page.shaped[2:4] == first.shaped[2:4] and not (page.is_reduced or page.is_mask)
    ]
    # Past 4 GB, ImageJ lists only a stack's first page.
    if first.imagedepth > 1 or (tiff.imagej_metadata or {}).get("images", 1) > len(pages):
        raise Undecodable("it is a stack or a volume; give each band a page, as OME-TIFF does")
    if len(pages) > 1 and (len({page.hash for page in pages}) > 1 or not _is_readable(first)):
        raise Undecodable(f"its {len(pages)} pages are not grey or RGB bands of one kind")
    return pages


def _with_lercs_nans(values: NDArray, content: bytes) -> NDArray:
    """LERC keeps NaNs as a validity mask, which tifffile leaves out. values: (h, w, samples)."""
    from imagecodecs import lerc_decode

    is_valid = lerc_decode(content, masks=True)[1]
    if is_valid is None:
        return values
    is_valid = is_valid.reshape(-1, values.shape[1], 1)[: len(values)]
    return np.where(is_valid, values, values.dtype.type("nan"))


def _decompress_lzw(content: bytes, size: int) -> Any:
    """Returns a buffer of up to `size` bytes."""
    from imagecodecs import lzw_decode

    from workflow.kernels.codecs.lzw import decompress_lzw

    values = decompress_lzw(content, size)
    # imagecodecs also reads the LZW of before TIFF 6, and says what is wrong with a damaged one.
    return lzw_decode(content, out=size) if values is None else values.data


def _is_readable(page: "TiffPage") -> bool:
    if not isinstance(page.bitspersample, int):
        return False
    if page.photometric == _YCBCR:  # The JPEG decoder converts it.
        return page.compression == _JPEG and page.planarconfig == 1 and page.samplesperpixel == 3
    if page.photometric == _PALETTE or page.bitspersample < 8:
        return page.photometric <= _PALETTE and page.samplesperpixel == 1
    return page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB)


def _lookup_table(page: "TiffPage") -> NDArray[np.uint8] | None:
    """A palette's colours (N, 3), or the greys (N, 1) of values of under 8 bits; else None."""
    if page.photometric == _PALETTE:
        if page.colormap is None:
            raise Undecodable("its palette is missing")
        colours = page.colormap[:3].T
        # Some writers give 8 bits where the standard wants 16.
        return np.ascontiguousarray(colours >> 8 if colours.max() > 255 else colours, np.uint8)
    if page.bitspersample >= 8:
        return None
    greys = np.linspace(0, 255, 2**page.bitspersample).round().astype(np.uint8)[:, None]
    return ~greys if page.photometric == _MIN_IS_WHITE else greys


@contextmanager
def _explained() -> Iterator[None]:
    """A damaged file raises many kinds of error, in tifffile and its codecs."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.EIO:  # Its bytes did not arrive.
            raise
        raise Undecodable(str(error)) from None
