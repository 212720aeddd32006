"""Cut a large JSON file's long list between its entries, without reading the file in order.

Each block of the file is scanned by itself, for both cases: that it starts outside a string, and
inside one. Going through those few numbers in order then tells which case holds for each block,
how deeply it is nested, and so where an entry ends in it. Nothing is guessed.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from workflow.formats.source import InvalidJson, Source, cut_short
from workflow.io.files import InputFile
from workflow.kernels.codecs.json_members import find_brackets

Text = NDArray[np.uint8]

_KEY_BYTES = 4096  # before a list, in which its name is looked for
_NEXT_ENTRY = re.compile(rb"[ \t\r\n]*,(?![ \t\r\n]*\])")


class Range(NamedTuple):
    """Whole entries of a list: from its bracket, or the end of an entry, to the end of another.

    first: the number of entries before them.
    """

    start: int
    stop: int
    first: int


class _Block(NamedTuple):
    """Depths are counted from the block's start.

    is_odd: it has an odd number of quotes. change: the depth at its end. lowest: the least depth.
    closes: how many brackets close to that depth. first_close: the place after the first of those.
    """

    is_escaped: int
    is_odd: int
    change: int
    lowest: int
    closes: int
    first_close: int


def scan_block(text: Text, is_escaped: bool) -> list[_Block]:
    """Summarise a block: if it starts outside a string, and if it starts inside one."""
    marks, is_odd = find_brackets(text, is_escaped)
    cases = []
    for in_string in (0, 1):
        ends, steps = _brackets(text, marks, in_string)
        depths = np.cumsum(steps)
        lowest = int(depths.min(initial=0))
        closes = ends[depths == lowest]
        first = closes.item(0) if len(closes) else 0
        cases.append(_Block(is_escaped, is_odd, int(steps.sum()), lowest, len(closes), first))
    return cases


@dataclass(frozen=True)
class LongList:
    """start: of its opening bracket. stop: of its closing one, or the file's end if it has none.

    sample_stop: the end of its first entry. ranges: all of its entries.
    """

    start: int
    stop: int
    sample_stop: int
    ranges: list[Range]


@dataclass(frozen=True)
class ScannedJson:
    """read: gives a new array of the text from a start to a stop. size: of all the text.

    scans: int64 (blocks, 2, 6), from `scan_block`.
    """

    file: InputFile
    read: Callable[[int, int], Text]
    size: int
    block_bytes: int
    scans: NDArray[np.int64]

    def find_list(self, member: str, range_bytes: int) -> LongList | None:
        """Find a top-level member's list, or for "" the file's own. None if it spans few blocks."""
        level, blocks = 2 if member else 1, list(self._blocks())
        for is_inside, group in groupby(blocks, lambda each: each[2] + each[3].lowest >= level):
            if not is_inside:
                continue
            inside = list(group)
            before, after = blocks[inside[0][0] - 1], blocks[inside[-1][0] + 1 :][:1]
            ends, depths = self._depths(*before)
            outside = np.flatnonzero(np.append(before[2], depths) < level)[-1]
            start = ends.item(outside) - 1
            if not self._is_list_of(member, start):
                continue
            early = ends[outside + 1 :][depths[outside + 1 :] == level].tolist()
            cuts, count = [], len(early)
            for number, _, depth, block in inside:
                if depth + block.lowest == level and block.closes:
                    cuts.append((number * self.block_bytes + block.first_close, count + 1))
                    count += block.closes
            if not cuts:
                return None
            stop = self.size
            for last in after:
                ends, depths = self._depths(*last)
                stop = ends[depths < level].item(0) - 1
            chosen = [(start, 0)]
            for cut in cuts[:-1]:  # No entry may follow the last.
                if cut[0] - chosen[-1][0] >= range_bytes:
                    chosen.append(cut)
            ranges = [Range(a, b, first) for (a, first), (b, _) in pairwise([*chosen, (stop, 0)])]
            return LongList(start, stop, early[0] if early else cuts[0][0], ranges)
        return None

    def shortened(self, member: str, found: LongList) -> Source | None:
        """The file with only the list's first entry; None if a later member replaces the list."""
        rest = self.read(found.stop, self.size)
        if member:
            later = Source(self.file, _joined(b'{"":[', rest)).decode(dict[str, msgspec.Raw])
            if member in later:
                return None
        source = Source(self.file, np.concatenate([self.read(0, found.sample_stop), rest]))
        if not member:  # No format is going to decode it.
            source.decode(msgspec.Raw)
        return source

    def sample(self, found: LongList) -> bytes:
        """The first entry, as a list."""
        return self.read(found.start, found.sample_stop).tobytes() + b"]"

    def entries(self, within: Range) -> Source:
        """A range's entries, as a list."""
        text = self.read(within.start, within.stop + 1)
        if within.first:
            if not (comma := _NEXT_ENTRY.match(text.data)):
                raise InvalidJson(f"{self.file.name}: not valid JSON at byte {within.start:,}.")
            text[comma.end() - 1] = ord("[")
        text[-1] = ord("]")
        return Source(self.file, text)

    def require_valid(self, member: str, found: LongList) -> None:
        """Raise for the file's first error of syntax, as decoding all of it would.

        Cuts are right up to that error. So each range is decoded in turn, after what makes it the
        start of a file, and must be valid as far as it goes.
        """
        lines, opening = 0, b'{"":[{}' if member else b"[{}"
        starts = [0, *(each.start for each in found.ranges[1:])]
        for start, end in pairwise([*starts, self.size]):
            size, stop = 16 * self.block_bytes, start
            while stop < end:  # After an error there may be no cut, so not all is read at once.
                size, stop = 4 * size, min(start + 4 * size, end)
                text = self.read(start, stop)
                whole = text if stop == end else text[: text.tobytes().rfind(b"}") + 1]
                try:
                    part = _joined(opening, whole) if start else whole
                    Source(self.file, part, lines).decode(msgspec.Raw)
                except InvalidJson as error:
                    if not error.is_cut_short:
                        raise
                    if stop == self.size:
                        raise cut_short(self.file.name, self.size) from None
            lines += int(np.count_nonzero(text == ord("\n")))

    def _blocks(self) -> Iterator[tuple[int, int, int, _Block]]:
        """Each block's number, whether it starts in a string, its depth there, and its scan."""
        in_string = depth = 0
        for number, cases in enumerate(self.scans.tolist()):
            yield number, in_string, depth, (block := _Block(*cases[in_string]))
            in_string, depth = in_string ^ block.is_odd, depth + block.change

    def _depths(
        self, number: int, in_string: int, depth: int, block: _Block
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The place in the file after each of a block's brackets, and the depth there."""
        start = number * self.block_bytes
        text = self.read(start, start + self.block_bytes)
        ends, steps = _brackets(text, find_brackets(text, bool(block.is_escaped))[0], in_string)
        return start + ends, depth + np.cumsum(steps)

    def _is_list_of(self, member: str, start: int) -> bool:
        before = self.read(max(start - _KEY_BYTES, 0), start + 1).tobytes()
        name = rb"[{,]\s*%s\s*:\s*" % re.escape(json.dumps(member).encode()) if member else b""
        return bool(re.search(name + rb"\[\Z", before))


def _brackets(
    text: Text, marks: NDArray[np.int32], in_string: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The place after each bracket outside strings, and 1 if it opens or -1 if it closes."""
    places = (marks[marks & 1 == in_string] >> 1).astype(np.int64)
    return places + 1, (text[places] & 2).astype(np.int64) - 1


def _joined(opening: bytes, text: Text) -> Text:
    return np.concatenate([np.frombuffer(opening, np.uint8), text])
