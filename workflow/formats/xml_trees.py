"""Parse an input file as XML."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lxml import etree

from workflow.errors import InputError
from workflow.formats.source import Source

Element = etree._Element

_OPTIONS: dict[str, Any] = {
    "resolve_entities": "internal",
    "remove_blank_text": True,
    "remove_comments": True,
    "remove_pis": True,
}
_FED_BYTES = 1 << 16
_ADVICE_TO_PROGRAMMERS = re.compile(r", (use|try) XML_PARSE_HUGE( option)?|, see xml\w+\.|\n")


def parse(source: Source) -> Element:
    """Parse the file in its declared encoding, and return the root. Every child is an element.

    libxml2 bounds the nesting and what entities expand to, and loads no entity from elsewhere.
    """
    markup, encoding = source.markup()
    with _explained(source):
        return etree.fromstring(markup.tobytes(), etree.XMLParser(encoding=encoding, **_OPTIONS))


def stream(source: Source, tags: tuple[str, ...]) -> Iterator[Element]:
    """Parse as `parse` does, and give the root's children that have these tags.

    Each is forgotten once the next is asked for, so the tree of a large file is never held.
    """
    markup, encoding = source.markup()
    parser: Any = etree.XMLPullParser(tag=tags, encoding=encoding, **_OPTIONS)
    with _explained(source):
        for start in range(0, len(markup), _FED_BYTES):
            parser.feed(markup[start : start + _FED_BYTES].tobytes())
            if start + _FED_BYTES >= len(markup):
                parser.close()
            for _, element in parser.read_events():
                if (root := element.getparent()) is not None and root.getparent() is None:
                    yield element
                    element.clear()
                    del root[: root.index(element)]


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except etree.XMLSyntaxError as error:
        cause = _ADVICE_TO_PROGRAMMERS.sub("", error.msg)
        raise InputError(
            f"{source.name}: not valid XML: {cause}. Correct it, or save it as UTF-8."
        ) from None
