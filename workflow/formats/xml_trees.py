"""Parse an input file as XML."""

import re

from lxml import etree

from workflow.errors import InputError
from workflow.formats.source import Source

Element = etree._Element

_ADVICE_TO_PROGRAMMERS = re.compile(r", (use|try) XML_PARSE_HUGE( option)?|, see xml\w+\.|\n")


def parse(source: Source) -> Element:
    """Parse the file in its declared encoding, and return the root. Every child is an element.

    libxml2 bounds the nesting and what entities expand to, and loads no entity from elsewhere.
    """
    markup, encoding = source.markup().lstrip(), None
    if isinstance(markup, str):  # A byte-order mark has settled the encoding.
        markup, encoding = markup.encode(), "utf-8"
    parser = etree.XMLParser(
        encoding=encoding,
        resolve_entities="internal",  # type: ignore[arg-type]
        remove_blank_text=True,
        remove_comments=True,
        remove_pis=True,
    )
    try:
        return etree.fromstring(markup, parser)
    except etree.XMLSyntaxError as error:
        cause = _ADVICE_TO_PROGRAMMERS.sub("", error.msg)
        raise InputError(
            f"{source.name}: not valid XML: {cause}. Correct it, or save it as UTF-8."
        ) from None
