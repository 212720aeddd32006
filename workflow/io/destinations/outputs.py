"""Open the destination at a path or URL, and explain why writing there failed."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from workflow.errors import StoreError
from workflow.io.destinations.destination import Destination, Revoked
from workflow.io.destinations.local_destination import LocalDestination
from workflow.io.locations import is_url
from workflow.io.staging import NoRenaming
from workflow.io.storage_options import Options


def destination_at(location: str, options: Options | None, staging: str) -> Destination:
    """staging: the key of this run's staging folder."""
    if not is_url(location):
        return LocalDestination(location, staging)
    from workflow.io.destinations.bucket_destination import BucketDestination

    return BucketDestination(location, options or {}, staging)


@contextmanager
def writing_explained(root: str) -> Iterator[None]:
    """Turn a destination's failure into a StoreError about `root`."""
    try:
        yield
    except Revoked:
        raise StoreError(
            f"{root}: cannot write: this run's staging is not there. Every worker must "
            "see the same storage at this path, and no other run may replace the store "
            "meanwhile; the same command then continues."
        ) from None
    except NoRenaming as error:
        raise StoreError(
            f"{root}: {error.strerror}. If it is a mounted bucket, give the bucket's URL, "
            "such as s3://bucket/train.zarr. Otherwise write to a local disk."
        ) from None
    except OSError as error:
        remedy = (
            "Free some space"
            if error.errno in (errno.ENOSPC, errno.EDQUOT)
            else "Check that this machine and every worker can write there"
        )
        raise StoreError(
            f"{root}: cannot write: {str(error.strerror).rstrip('.')}. {remedy}; the same "
            "command then continues."
        ) from None
