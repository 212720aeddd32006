"""Decide which URLs get the user's `storage_options`, which may hold credentials.

Options under a protocol's name, as in {"s3": {...}}, are for every URL of that protocol. The others
are for one URL, their owner, and for those that are like it.
"""

from collections.abc import Mapping
from typing import Any

from workflow.io.locations import is_url

Options = dict[str, Any]

BUCKET_PROTOCOLS = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az"}


def protocols_of(url: str) -> list[str]:
    """One for each link of a URL that fsspec chains with ::, the outermost first."""
    return [link.partition("://")[0] for link in url.split("::")]


def by_protocol(url: str, options: Options | None) -> dict[str, Options]:
    """New options for each protocol of `url`. The outermost gets those that name none."""
    named, plain = _split(options)
    outermost, *_ = protocols = [each for each in protocols_of(url) if each.isidentifier()]
    return {p: dict(named.get(p, {})) | (plain if p == outermost else {}) for p in protocols}


def options_for(
    location: str, options: Options | None, owner: str, *, any_host: bool = False
) -> Options | None:
    """The part of the options that `location` gets; all of them if the owner is no URL.

    any_host: the same protocol is enough. Otherwise that is so for object storage only.
    """
    if not (is_url(location) and is_url(owner)):
        return options
    ours, theirs = (each.split("/")[:3] for each in (location, owner))
    any_host |= protocols_of(owner)[0] in BUCKET_PROTOCOLS
    return options if ours == theirs or (any_host and ours[0] == theirs[0]) else _split(options)[0]


def _split(options: Options | None) -> tuple[Options, Options]:
    """Those under a protocol's name, and the rest."""
    from fsspec import available_protocols, registry

    given, known = options or {}, {*available_protocols(), *registry}
    named = {key: each for key, each in given.items() if key in known and isinstance(each, Mapping)}
    return named, {key: each for key, each in given.items() if key not in named}
