"""Rectangles of an image's pixels, and the tiles that they touch."""

from collections.abc import Iterator

Window = tuple[slice, slice]  # rows and columns, each with a start and a stop


def whole(height: int, width: int) -> Window:
    return slice(0, height), slice(0, width)


def checked_window(window: Window | None, height: int, width: int) -> Window:
    """The window with both ends of each slice given. None is the whole image."""
    if window is None:
        return whole(height, width)
    parts = []
    for part, side in zip(window, (height, width), strict=True):
        start, stop = int(part.start or 0), int(side if part.stop is None else part.stop)
        if part.step not in (None, 1) or not 0 <= start <= stop <= side:
            raise ValueError(f"The window {window} is not inside an image of {height} x {width}.")
        parts.append(slice(start, stop))
    return parts[0], parts[1]


def size_of(window: Window) -> tuple[int, int]:
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def overlaps(part: slice, tile: int) -> list[tuple[int, slice, slice]]:
    """Along one axis, each tile that `part` touches, with their overlap in `part` and in it."""
    found = []
    for number in range(part.start // tile, -(-part.stop // tile) * (part.stop > part.start)):
        edge = number * tile
        low, high = max(part.start, edge), min(part.stop, edge + tile)
        found.append(
            (number, slice(low - part.start, high - part.start), slice(low - edge, high - edge))
        )
    return found


def cover(height: int, width: int, size: tuple[int, int]) -> Iterator[Window]:
    """Cut an image into windows of at most this height and width, row by row."""
    for top in range(0, height, size[0]):
        for left in range(0, width, size[1]):
            yield slice(top, min(top + size[0], height)), slice(left, min(left + size[1], width))
