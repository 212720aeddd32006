"""The one XML parser: encodings and limits."""

import numpy as np
import pytest

from workflow import InputError
from workflow.formats.source import Source
from workflow.formats.xml_trees import parse
from workflow.io.files import InputFile


def parsed(content):
    return parse(Source(InputFile.at("a.xml"), np.frombuffer(content, np.uint8)))


@pytest.mark.parametrize(
    ("declared", "written"),
    [
        ("utf8", "utf-8"),
        ("UTF-8", "utf-8-sig"),
        ("GB2312", "gbk"),
        ("Big5", "big5"),
        ("Shift_JIS", "sjis"),
        ("UTF-16", "utf-16"),
        ("UTF-8", "utf-16-be"),
        ("UTF-32", "utf-32"),
    ],
)
def test_encodings(declared, written):
    text = f'\r\n<?xml version="1.0" encoding="{declared}"?><a><!-- b --><?c d?><e>狗</e></a>'
    assert [(each.tag, each.text) for each in parsed(text.encode(written))] == [("e", "狗")]


def test_the_limits():
    def entities(count):
        return b'<!DOCTYPE a [<!ENTITY e "%s">]><a>%s</a>' % (b"x" * 1000, b"&e;" * count)

    for within, past in [
        (b"<a>" * 256 + b"</a>" * 256, b"<a>" * 257 + b"</a>" * 257),
        (b'<a b="%s"/>' % (b"x" * 9_900_000), b'<a b="%s"/>' % (b"x" * 10_100_000)),
        (entities(900), entities(1100)),
    ]:
        assert parsed(within).tag == "a"
        with pytest.raises(InputError, match=r"^a\.xml: not valid XML: [^_\n]*$"):
            parsed(past)


@pytest.mark.parametrize("doctype", ['SYSTEM "{}"', '[<!ENTITY % p SYSTEM "{}">%p;]'])
def test_no_declarations_are_loaded_from_elsewhere(tmp_path, doctype):
    (path := tmp_path / "a.dtd").write_text('<!ENTITY e "cat">')
    with pytest.raises(InputError, match="not defined"):
        parsed(f"<!DOCTYPE a {doctype.format(path)}><a>&e;</a>".encode())
