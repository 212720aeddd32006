"""An oracle for geometric steps: a sample as a function of real coordinates, on painted masks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

PADDING = 255


class Seen(NamedTuple):
    """What lies at N points. is_unsure: the point is on a frame's edge, but for rounding."""

    image: Any  # (N, 3)
    semantic: Any  # (N,)
    masks: Any  # (N, objects of all sources)
    is_unsure: Any


@dataclass
class Scene:
    height: int
    width: int
    at: Any  # from points (N, 2) within the frame to a Seen

    @classmethod
    def of(cls, stored):
        image, semantic, masks = stored.image, stored.semantic[..., 0], stored.masks

        def at(points):
            x, y = (
                np.floor(points + 1e-7).astype(int).clip(0, (stored.width - 1, stored.height - 1)).T
            )
            return Seen(image[y, x], semantic[y, x], masks[:, y, x].T, np.zeros(len(x), bool))

        return cls(stored.height, stored.width, at)

    def warp(self, matrix, height, width, fill=(0, 0, 0)):
        matrix = np.array(matrix, float)

        def at(points):
            old = np.linalg.solve(matrix[:, :2], (points - matrix[:, 2]).T).T
            margins = np.hstack([old, (self.width, self.height) - old]).min(axis=1)
            seen, outside = self.at(old), margins < 0
            seen.image[outside], seen.semantic[outside], seen.masks[outside] = fill, PADDING, False
            return seen._replace(is_unsure=seen.is_unsure | (np.abs(margins) < 1e-4))

        return Scene(height, width, at)

    def resize(self, height, width):
        return self.warp([[width / self.width, 0, 0], [0, height / self.height, 0]], height, width)

    def crop(self, left, top, width, height, fill=(0, 0, 0)):
        return self.warp([[1, 0, -left], [0, 1, -top]], height, width, fill)

    def recolour(self, change):
        def at(points):
            seen = self.at(points)
            return seen._replace(image=change(seen.image))

        return Scene(self.height, self.width, at)

    def under(self, other, objects=None):
        """With another on top: within these objects' masks, or else wherever it is not padding."""

        def at(points):
            below, top = self.at(points), other.at(points)
            shows = (
                top.semantic != PADDING if objects is None else top.masks[:, objects].any(axis=1)
            )
            return Seen(
                np.where(shows[:, None], top.image, below.image),
                np.where(shows, top.semantic, below.semantic),
                np.hstack([below.masks & ~shows[:, None], top.masks]),
                below.is_unsure | top.is_unsure,
            )

        return Scene(self.height, self.width, at)

    def painted(self):
        """A Seen of the pixels' centres, with (H, W) in place of N."""
        y, x = np.mgrid[: self.height, : self.width] + 0.5
        seen = self.at(np.column_stack([x.ravel(), y.ravel()]))
        return Seen(*(each.reshape(*x.shape, *each.shape[1:]) for each in seen))
