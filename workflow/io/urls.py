"""Keep the credentials that a URL may hold out of messages and stores.

A password may hold a slash, so `http://a:1/b@c` has either a port or a password. Libraries take it
for a port, and so does a URL that is kept to be used again. A message hides it.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = "(?i:key|secret|token|pass|auth|credential|sig|connection)"
_LINK = re.compile(r"(?:(?!::[\w+]+://).)+", re.DOTALL)  # fsspec chains URLs with ::
_USER = r"[^/?:\[]*"
_IN_A_BUCKET = r"(?<=s3://)|(?<=s3a://)|(?<=gs://)|(?<=gcs://)"
_HOST_AND_PORT = rf"(?!{_IN_A_BUCKET})[^/?]*:\d{{1,5}}[/?]"

_LOGIN = re.compile(rf"(?<=://)(?:(?!{_HOST_AND_PORT}){_USER}:[^@]*)?[^/?]*@")
# Up to the last @ that could end a password, which one in a query's value cannot.
_POSSIBLE_LOGIN = re.compile(rf"(?<=://){_USER}:(?:(?!://)[^?])*(?:\?[^=]*)?@")
# Off the web a ? may be part of a name. In a bucket's key it is, unless a secret follows it.
_QUERY = re.compile(
    r"(?P<before>(?i:https?)://[^?]*"
    rf"|(?:{_IN_A_BUCKET})[^?]*(?=\?.*{_SECRET_NAME}[\w-]*=)"
    rf"|://(?!{_IN_A_BUCKET})[^?]*(?=\?.*=))"
    r"(?P<query>\?.*)"
)
_LONGEST_COMMON_TEXT = 3  # To hide a shorter secret everywhere would garble a message.


def without_credentials(location: str) -> str:
    """Remove the login and any secret query, for a URL that is stored and used again."""
    return _LINK.sub(lambda link: _cleaned(link[0]), location)


def shown(location: str) -> str:
    """The location for messages: without credentials, and with … for what may be a password."""

    def stand_in(possible: re.Match[str]) -> str:
        certain = _LOGIN.match(possible.string, possible.start())
        return "" if certain and certain.end() >= possible.end() else "…"

    return _LINK.sub(lambda link: _cleaned(_POSSIBLE_LOGIN.sub(stand_in, link[0])), location)


def scrubbed(message: str, location: str, options: Mapping[str, Any]) -> str:
    """A library's message, without any of the credentials that it was given."""
    found = []
    for link in _LINK.findall(location):
        found += [*_LOGIN.findall(link), *_POSSIBLE_LOGIN.findall(link)]
        found += [each["query"] for each in _QUERY.finditer(link)]
    pieces = [piece for each in found for piece in re.findall(r"[^:/@?&]+", each)]
    message = shown(message)
    for secret in sorted([*pieces, *_secret_options(options)], key=len, reverse=True):
        text = re.escape(secret)
        is_common = len(secret) <= _LONGEST_COMMON_TEXT
        message = re.sub(rf"(?<=:){text}\b" if is_common else text, "***", message)
    return message


def _cleaned(link: str) -> str:
    return _QUERY.sub(r"\g<before>", _LOGIN.sub("", link))


def _secret_options(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_options(value)
        elif value and isinstance(value, str) and re.search(_SECRET_NAME, name):
            yield value
