"""Keep the credentials that a URL may hold out of messages and stores."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# A user name and password, which may hold a slash as a port's number cannot; and a query.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/@:\[]*:(?!\d+[/?])[^@]*)?[^/?]*@|\?(?:(?!::).)*")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|credential|sig|connection", re.IGNORECASE)


def shown(location: str) -> str:
    """The location without credentials."""
    return _CREDENTIALS.sub("", location) if "://" in location else location


def scrubbed(message: str, location: str, options: Mapping[str, Any]) -> str:
    """A library's message, without any of the credentials that it was given."""
    found = _CREDENTIALS.findall(location) if "://" in location else []
    pieces = [piece for each in found for piece in re.split(r"[:/@?&]", each)]
    for secret in sorted([*pieces, *_secret_options(options)], key=len, reverse=True):
        message = message.replace(secret, "***") if len(secret) > 3 else message
    return shown(message)


def _secret_options(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_options(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(name):
            yield value
