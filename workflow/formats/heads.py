"""What the start of a JSON or XML file shows of its structure, for recognising formats."""

import re
from collections.abc import Iterator

_JSON_TOKEN = re.compile(rb'"((?:[^"\\]++|\\.)*+)"(\s*:)?|([\[{])|[\]}]')
_COMMENT_OR_TAG = re.compile(rb"<!--.*?-->|<([A-Za-z_][^\s/>]*)", re.DOTALL)


def first_keys(head: bytes) -> Iterator[bytes]:
    """The keys of the file's object, or of the first object in its list, as far as they show."""
    depth = -head.startswith(b"[")
    for token in _JSON_TOKEN.finditer(head):
        if token[1] is not None:
            if token[2] and depth == 1:
                yield token[1]
        elif token[3]:
            depth += 1
        elif (depth := depth - 1) <= 0:
            return


def root_tag(head: bytes) -> bytes:
    """Empty if the file is not XML."""
    tags = (token[1] for token in _COMMENT_OR_TAG.finditer(head)) if head.startswith(b"<") else ()
    return next(filter(None, tags), b"")
