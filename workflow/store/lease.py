"""Notice that a store at a URL has been replaced, where a byte range would not show it.

A job waits for LEASE_SECONDS between removing an earlier job's job.json and writing. So whoever saw
that file less than that long ago has read none of the new job's bytes.
"""

import time
from collections.abc import Callable

LEASE_SECONDS = 1.0


class Lease:
    """There is no lock, which a fork could keep."""

    def __init__(self) -> None:
        self._confirmed = self._asked = -LEASE_SECONDS

    def confirm(self, check: Callable[[], None]) -> None:
        """Check the owner after a read, unless that was done lately. One thread renews early.

        check: raises if another job owns the store.
        """
        now = time.monotonic()
        if now - self._confirmed > LEASE_SECONDS or now - self._asked > LEASE_SECONDS / 2:
            self._asked = now
            check()
            self._confirmed = max(self._confirmed, now)
