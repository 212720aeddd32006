"""Draw users' text in any script. A character that no font has is written as its escape."""

import os
import string
import unicodedata
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import cast

from PIL import ImageDraw, ImageFont, features

from workflow.viz.class_colours import Colour
from workflow.wording import printable

_PILLOWS_FONT = "Pillow's default"  # in place of a path. It has little more than ASCII.
_FONT_FOLDERS = (
    "/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts",
    "/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts", "$WINDIR/Fonts",
    "$LOCALAPPDATA/Microsoft/Windows/Fonts",
)  # fmt: skip
_ASCII = string.ascii_letters + string.digits + string.punctuation
_UNASSIGNED = "\U0010ffff"
_SHAPED_SCRIPTS = range(0x0590, 0x10A0)  # from Hebrew and Arabic to Myanmar
_MOST_CHARACTERS = 300


class Lettering:
    """Measures and draws text. undrawn: the characters that were written as escapes so far."""

    def __init__(self) -> None:
        self.undrawn: set[str] = set()

    def width(self, text: str, size: int) -> float:
        return sum(_font(path, size).getlength(run) for path, run in self._runs(text))

    def shortened(self, text: str, size: int, room: float) -> str:
        """Cut out the text's middle until it fits `room`. Names tend to differ at their ends."""
        kept = min(len(text), _MOST_CHARACTERS)
        while True:
            short = f"{text[: kept - kept // 2]}…{text[len(text) - kept // 2 :]}"
            short = text if kept == len(text) else short
            width = self.width(short, size)
            if width <= room or kept == 0:
                return short
            kept = max(min(kept - 1, int(kept * room / width)), 0)

    def write(
        self,
        canvas: ImageDraw.ImageDraw,
        x: float,
        top: float,
        text: str,
        size: int,
        colour: Colour,
    ) -> float:
        """Draw a line, about 1.3 times `size` high. Returns the x at which it ends."""
        for path, run in self._runs(text):
            font = _font(path, size)
            canvas.text((round(x), top + size), run, colour, font, anchor="ls")
            x += font.getlength(run)
        return x

    def _runs(self, text: str) -> list[tuple[str, str]]:
        """Split text by font, into (path, text). Shaping works only within a run, so use few."""
        text = unicodedata.normalize("NFC", printable(text))
        usual = _font_with(_ASCII) or _PILLOWS_FONT
        if text.isascii():
            return [(usual, text)]
        if whole := _font_with(text):
            return [(whole, text)]
        self.undrawn.update(each for each in text if not _font_with(each))
        text = "".join(each if _font_with(each) else ascii(each)[1:-1] for each in text)
        runs = []
        for is_usual, letters in groupby(text, lambda each: _font_with(each) == usual):
            run = "".join(letters)
            if path := usual if is_usual else _font_with(run):
                runs.append((path, run))
            else:
                runs += [(str(path), "".join(part)) for path, part in groupby(run, _font_with)]
        return runs


@lru_cache(64)
def _font(path: str, size: int, layout: ImageFont.Layout | None = None) -> ImageFont.FreeTypeFont:
    if path == _PILLOWS_FONT:
        return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
    return ImageFont.FreeTypeFont(path, size, layout_engine=layout)


@lru_cache(4096)
def _font_with(text: str) -> str | None:
    """The path of the first font that draws all of it properly."""
    if not features.check("raqm") and any(ord(each) in _SHAPED_SCRIPTS for each in text):
        return None  # It would come out backwards, or in pieces.
    visible = {each for each in text if unicodedata.category(each) not in ("Cf", "Zs")}
    fonts = *_system_fonts(), _PILLOWS_FONT
    return next((path for path in fonts if all(_has(path, each) for each in visible)), None)


@lru_cache(65_536)
def _has(path: str, character: str) -> bool:
    try:
        return _glyph(path, character) != _glyph(path, _UNASSIGNED)
    except OSError:  # not a font that FreeType can scale
        return False


@lru_cache(64)
def _glyph(path: str, character: str) -> tuple[tuple[int, int], bytes]:
    mask = _font(path, 16, ImageFont.Layout.BASIC).getmask(character)
    return mask.size, bytes(mask)


@cache
def _system_fonts() -> list[str]:
    """Font files, plain sans-serif first. Not Apple's LastResort, which draws only boxes."""
    folders = (Path(os.path.expanduser(os.path.expandvars(each))) for each in _FONT_FOLDERS)
    files = [
        file
        for folder in folders
        for file in folder.rglob("*")
        if file.suffix.lower() in (".ttf", ".otf", ".ttc") and file.stem != "LastResort"
    ]

    def preference(file: Path) -> tuple[bool, int, Path]:
        name = file.stem.lower().removesuffix("-regular")
        return "sans" not in name and "arial" not in name, len(name), file

    return list(map(str, sorted(files, key=preference)))
