"""Load the photograph that an image's annotations describe."""

import cv2
import numpy as np
from numpy.typing import NDArray

from workflow.annotations.photographs import photograph_path
from workflow.errors import InputError


def load_photograph(folder: str, file_name: str, height: int, width: int) -> NDArray[np.uint8]:
    """Returns (height, width, 3) RGB. EXIF rotation is applied if only that gives this size."""
    path = photograph_path(folder, file_name)
    try:
        encoded = np.fromfile(path, np.uint8)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path}: cannot be read ({getattr(error, 'strerror', error)}). "
            "Pass the folder that holds the images as images=."
        ) from None
    for orientation in (cv2.IMREAD_IGNORE_ORIENTATION, 0):
        pixels = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB | orientation) if len(encoded) else None
        if pixels is None:
            raise InputError(f"{path}: not an image that can be decoded. Replace the file.")
        if pixels.shape[:2] == (height, width):
            return pixels.astype(np.uint8, copy=False)
        found = f"{pixels.shape[0]} x {pixels.shape[1]}"
    raise InputError(
        f"{path}: the image is {found} (height x width), but it was annotated as {height} x "
        f"{width}. Use the images that the annotations were made on."
    )
