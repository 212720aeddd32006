"""Try a storage operation again while its error may pass."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_PATIENCE_SECONDS = 15
_FIRST_WAIT_SECONDS = 0.05
_JITTER = random.SystemRandom()  # The global generator's sequence is the caller's.


def retried(operation: Callable[[], Result], may_pass: Callable[[Exception], bool]) -> Result:
    wait, deadline = _FIRST_WAIT_SECONDS, None
    while True:
        try:
            return operation()
        except Exception as error:
            # From the first failure on, since that may have been a long timeout.
            deadline = deadline or time.monotonic() + _PATIENCE_SECONDS
            if not may_pass(error) or time.monotonic() + wait > deadline:
                raise
        time.sleep(wait * _JITTER.uniform(0.5, 1))
        wait *= 2
