"""Draw one sample: its masks, boxes and class names, and its mask targets beside them."""

import io
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps, PngImagePlugin

from workflow.errors import InputError
from workflow.viz.class_colours import Colour, class_colour, luminance
from workflow.viz.drawable import DrawableDataset, DrawableSample
from workflow.viz.fonts import Lettering
from workflow.viz.overlay import IGNORED, Overlay
from workflow.wording import counted

SOFTWARE = "mask-workflow preview"

PAPER: Colour = (24, 26, 30)
_NO_IMAGE: Colour = (58, 61, 68)
_TEXT_COLOUR: Colour = (240, 240, 240)
_FAINT: Colour = (160, 164, 172)
_ALERT: Colour = (255, 170, 90)

_TEXT, _SMALL_TEXT, _LINE, _TAG_HEIGHT = 13, 11, 19, 15
_MARGIN = 8
_TARGET, _TARGET_STEP, _TARGET_COLUMNS = 56, 66, 3
_LEGEND_LINES = 2
_MOST_TAGS = 200
_DASH = 5
_NOTEBOOK_WIDTH = 560

Box = tuple[float, float, float, float]


class Panels:
    """Draws a store's samples. width: the most that an image takes, in pixels.

    plain: leave the images out. unread: why each image that was wanted could not be shown.
    """

    def __init__(self, dataset: DrawableDataset, width: int, plain: bool = False) -> None:
        self.lettering = Lettering()
        self.unread: list[str] = []
        self._dataset, settings = dataset, dataset.settings
        self._classes = dataset.classes
        self._has_images = dataset.has_images and not plain
        self._first_label = int(dataset.has_background)
        self._ignored = dataset.ignore_index
        self._has_instance = settings["masks.instance"]
        self._has_targets = dataset.has_masks and settings["targets.rois"] != "none"
        self._image_limits = width, width * 3 // 4
        self._width = width + self._has_targets * _TARGET_COLUMNS * _TARGET_STEP

    def draw(self, sample: DrawableSample, alerts: Sequence[str] = ()) -> Image.Image:
        """Draw an RGB panel, of a fixed width and any height. alerts: lines to put under it."""
        scale = min(self._image_limits[0] / sample.width, self._image_limits[1] / sample.height)
        size = max(round(sample.width * scale), 1), max(round(sample.height * scale), 1)
        background, warnings = self._background(sample, size)
        alerts = [*alerts, *warnings]
        overlay = None
        if self._dataset.has_masks:
            overlay = Overlay.of(sample, size[1], size[0], self._has_instance)
            painted = overlay.paint(np.asarray(background), self._colour, self._first_label)
            background = Image.fromarray(painted)
        self._draw_boxes(ImageDraw.Draw(background), sample, scale)

        top = _LINE + 2
        height = top + self._image_limits[1] + (_LEGEND_LINES + len(alerts) + 1) * _LINE
        panel = Image.new("RGB", (self._width, height), PAPER)
        panel.paste(background, (0, top))
        canvas = ImageDraw.Draw(panel)
        self._write_caption(canvas, sample)
        self._write_tags(canvas, sample, overlay, scale, (0, top, size[0], top + size[1]))
        bottom = top + size[1]
        if self._has_targets:
            bottom = max(bottom, self._draw_targets(panel, sample, size[0] + _MARGIN, top))
        bottom = self._write_legend(canvas, sample, overlay, bottom + 3)
        for alert in alerts:
            self._write(canvas, 0, bottom, alert, _TEXT, _ALERT, self._width)
            bottom += _LINE
        return panel.crop((0, 0, self._width, bottom))

    def _colour(self, label: int) -> Colour:
        return IGNORED if label == self._ignored else class_colour(label - self._first_label)

    def _write(
        self, canvas: ImageDraw.ImageDraw, x: float, top: float, text: str, size: int,
        colour: Colour, room: float,
    ) -> float:  # fmt: skip
        text = self.lettering.shortened(text, size, room)
        return self.lettering.write(canvas, x, top, text, size, colour)

    def _background(
        self, sample: DrawableSample, size: tuple[int, int]
    ) -> tuple[Image.Image, list[str]]:
        warnings = []
        if self._has_images:
            try:
                return Image.fromarray(sample.image).resize(size, Image.Resampling.HAMMING), []
            except InputError as error:
                self.unread.append(str(error))
                warnings = ["The image is missing, unreadable or of another size"]
        return Image.new("RGB", size, _NO_IMAGE), warnings

    def _draw_boxes(
        self, canvas: ImageDraw.ImageDraw, sample: DrawableSample, scale: float
    ) -> None:
        boxes = _corners(sample, scale)
        for index in np.flatnonzero(~sample.is_stuff).tolist():
            left, top, right, bottom = boxes[index]
            colour = self._colour(sample.labels.item(index))
            if not sample.is_crowd[index]:
                canvas.rectangle((left, top, right, bottom), outline=colour)
                continue
            for x in range(left, right + 1, 2 * _DASH):
                for y in (top, bottom):
                    canvas.line((x, y, min(x + _DASH, right), y), colour)
            for y in range(top, bottom + 1, 2 * _DASH):
                for x in (left, right):
                    canvas.line((x, y, x, min(y + _DASH, bottom)), colour)

    def _write_caption(self, canvas: ImageDraw.ImageDraw, sample: DrawableSample) -> None:
        facts = f"{sample.height} x {sample.width}, {counted(len(sample.labels), 'object')}"
        if window := getattr(sample, "window", None):
            facts = f"at {window[0]}, {window[1]}: {facts}"
        room = self._width - self.lettering.width(facts, _SMALL_TEXT) - 2 * _MARGIN
        x = self._write(canvas, 0, 0, f"id {sample.image_id}", _TEXT, _FAINT, room / 2)
        x = self._write(canvas, x + _MARGIN, 0, sample.file_name, _TEXT, _TEXT_COLOUR, room - x)
        self.lettering.write(canvas, x + _MARGIN, _TEXT - _SMALL_TEXT, facts, _SMALL_TEXT, _FAINT)

    def _write_tags(
        self, canvas: ImageDraw.ImageDraw, sample: DrawableSample, overlay: Overlay | None,
        scale: float, frame: Box,
    ) -> None:  # fmt: skip
        """Write class names by the objects. A small object gets one only if its class has none."""
        boxes, labels = _corners(sample, scale), sample.labels.tolist()
        areas = [(right - left) * (bottom - top) for left, top, right, bottom in boxes]
        order = sorted(range(len(boxes)), key=lambda i: (not sample.is_crowd[i], -areas[i]))
        kinds = [(labels[index], bool(sample.is_crowd[index])) for index in order]
        firsts = set(dict(zip(kinds[::-1], order[::-1], strict=True)).values())
        taken: list[Box] = []
        for index in sorted(order, key=lambda index: index not in firsts)[:_MOST_TAGS]:
            mark = " (crowd)" * bool(sample.is_crowd[index])
            name = self._classes[labels[index]]
            name = self.lettering.shortened(name, _SMALL_TEXT, self._image_limits[0] / 2)
            width = sum(self.lettering.width(text, _SMALL_TEXT) for text in (name, mark)) + 6
            if index not in firsts and areas[index] < 2 * width * _TAG_HEIGHT:
                continue
            left, top, right, bottom = boxes[index]
            corners: list[tuple[float, float]]
            corners = [(left, top - _TAG_HEIGHT), (left, bottom + 1), (right - width, top)]
            if sample.is_stuff[index] and overlay and (at := overlay.middle_of(labels[index])):
                corners = [
                    (at[0] - width / 2, at[1] + step * _TAG_HEIGHT) for step in (-0.5, -2, 1)
                ]
            if tag := _free_place(corners, width, frame, taken):
                taken.append(tag)
                colour = self._colour(labels[index])
                canvas.rectangle(tag, colour)
                text_colour, x = (PAPER if luminance(colour) > 115 else _TEXT_COLOUR), tag[0] + 3
                for text in (name, mark):
                    x = self.lettering.write(canvas, x, tag[1], text, _SMALL_TEXT, text_colour)

    def _draw_targets(self, panel: Image.Image, sample: DrawableSample, left: int, top: int) -> int:
        """Draw the mask targets. Returns the y at which they end."""
        canvas, rois = ImageDraw.Draw(panel), sample.rois
        targets, step = rois.mask_targets, _TARGET + _LINE - 3
        columns = (self._width - left + _TARGET_STEP - _TARGET - 2) // _TARGET_STEP
        room = columns * max(self._image_limits[1] // step, 1)
        shown = len(targets) if len(targets) <= room else room - 1
        for index in range(min(len(targets), room)):
            row, column = divmod(index, columns)
            x, y = left + column * _TARGET_STEP, top + row * step
            if index == shown:
                more = f"+{len(targets) - shown:,} more"
                self.lettering.write(canvas, x, y + _TARGET // 3, more, _SMALL_TEXT, _FAINT)
                break
            label = rois.labels.item(index)
            canvas.rectangle((x, y, x + _TARGET + 1, y + _TARGET + 1), outline=self._colour(label))
            grey = Image.fromarray((targets[index] * 255).round().astype(np.uint8))
            panel.paste(grey.resize((_TARGET, _TARGET), Image.Resampling.NEAREST), (x + 1, y + 1))
            name = self._classes[label]
            self._write(canvas, x, y + _TARGET + 2, name, _SMALL_TEXT - 1, _FAINT, _TARGET_STEP - 3)
        return top + -(-min(len(targets), room) // columns) * step

    def _write_legend(
        self, canvas: ImageDraw.ImageDraw, sample: DrawableSample, overlay: Overlay | None, top: int
    ) -> int:
        """List each class with its number of objects. Returns the y at which the list ends."""
        entries = [
            (label, self._classes[label], f" {count:,}")
            for label, count in Counter(sample.labels.tolist()).most_common()
        ]
        if overlay and (overlay.labels == self._ignored).any():
            entries.insert(0, (self._ignored, "ignored", ""))
        x, line = 0.0, 1
        for done, (label, name, count) in enumerate(entries):
            room = self._width - 70 * (line == _LEGEND_LINES)
            name = self.lettering.shortened(name, _TEXT, self._width - 130)
            if x + 14 + self.lettering.width(name + count, _TEXT) > room:
                if line == _LEGEND_LINES:
                    self.lettering.write(
                        canvas, x, top, f"+{len(entries) - done} more", _TEXT, _FAINT
                    )
                    break
                x, top, line = 0, top + _LINE, line + 1
            canvas.rectangle((x, top + 4, x + 9, top + 13), self._colour(label))
            x = self.lettering.write(canvas, x + 14, top, name, _TEXT, _TEXT_COLOUR)
            x = self.lettering.write(canvas, x, top, count, _TEXT, _FAINT) + 12
        return top + _LINE


def _corners(sample: DrawableSample, scale: float) -> list[list[int]]:
    """Each box's first and last pixels as drawn, within the image."""
    last = np.tile([round(sample.width * scale) - 1, round(sample.height * scale) - 1], 2)
    corners = (sample.boxes.astype(np.float64) * scale).round() - [0, 0, 1, 1]
    corners = corners.clip(0, last.clip(0)).astype(np.int64)
    corners[:, 2:] = np.maximum(corners[:, 2:], corners[:, :2])
    return corners.tolist()


def _free_place(
    corners: Sequence[tuple[float, float]], width: float, frame: Box, taken: list[Box]
) -> Box | None:
    """A tag's box at the first of `corners` where, moved into the frame, it overlaps no other."""
    for x, y in corners:
        x = max(min(x, frame[2] - width - 1), 0)
        y = max(min(frame[1] + y, frame[3] - _TAG_HEIGHT), frame[1])
        tag = x, y, x + width, y + _TAG_HEIGHT - 1
        if all(x > b[2] or y > b[3] or tag[2] < b[0] or tag[3] < b[1] for b in taken):
            return tag
    return None


def as_png(image: Image.Image) -> bytes:
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", SOFTWARE)
    image.save(encoded := io.BytesIO(), "PNG", compress_level=2, pnginfo=signature)
    return encoded.getvalue()


def as_notebook_png(dataset: DrawableDataset, sample: DrawableSample) -> bytes:
    return as_png(ImageOps.expand(Panels(dataset, _NOTEBOOK_WIDTH).draw(sample), _MARGIN, PAPER))
