"""Tell whether a destination is free for a job, and give it up again."""

import json
import time

from workflow.io.destinations.destination import Destination, read_if_there
from workflow.io.scratch import SCRATCH_FOLDER
from workflow.store import lease
from workflow.store.manifest import GROUPS, LAYOUT_KEY, OWN_FOLDER, OWNER_KEY, STAGING

# It lists the last job's arrays, in which late tasks may still leave shards.
_RELEASED = f"{STAGING}/released"


def is_vacant(destination: Destination) -> bool:
    """Whether nothing is there, but for what a run leaves that no longer owns the place."""
    top = destination.entries("") - {".DS_Store", SCRATCH_FOLDER}
    if not (released := read_if_there(destination, _RELEASED)):
        return top <= {OWN_FOLDER} and destination.entries(OWN_FOLDER) <= {STAGING}
    if not top <= {OWN_FOLDER, *GROUPS} or read_if_there(destination, OWNER_KEY):
        return False
    shards = tuple(f"{array}/c." for array in json.loads(released))
    return all(key.startswith(shards) for key in destination.sizes(GROUPS))


def release(destination: Destination) -> None:
    """Give up a place whose shards are gone: to another job, or for good."""
    if destination.stops_late_writes:
        return destination.remove_folders(GROUPS, OWN_FOLDER)
    destination.create([(_RELEASED, read_if_there(destination, LAYOUT_KEY) or b"{}")])
    destination.remove([LAYOUT_KEY])
    destination.remove([OWNER_KEY])
    destination.withdraw()
    time.sleep(lease.LEASE_SECONDS)
