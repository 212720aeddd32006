"""Spare large arrays the page faults of memory that comes fresh from the system."""

import numpy as np


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for the next arrays.

    It keeps up to twice the largest block that it has seen, if that is under 32 MB.
    """
    np.empty(31 << 20, np.uint8)
