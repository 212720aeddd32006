"""The fields of an object, an image or a class that have no column. They are kept as JSON text."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

NESTED = "attributes"  # the field in which CVAT's and Datumaro's COCO files have a tool's own


def _as_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_encode = msgspec.json.Encoder(enc_hook=_as_builtin).encode


def encode_fields(fields: Mapping[str, Any] | None) -> bytes:
    """A JSON object, or b"" if there are no fields."""
    return _encode(fields) if fields else b""


def decode_fields(text: Any) -> dict[str, Any]:
    """The inverse of `encode_fields`. text: bytes-like or str, as odd as an input file's may be."""
    try:
        return msgspec.json.decode(text or b"{}")
    except (msgspec.DecodeError, UnicodeDecodeError):  # a number such as 1e999, or not UTF-8
        return json.loads(text if isinstance(text, str) else bytes(text).decode(errors="replace"))


def merge_fields(texts: Iterable[bytes]) -> bytes:
    """All the fields of these texts, each with its first value."""
    distinct = list(dict.fromkeys(filter(None, texts)))
    if len(distinct) < 2:
        return b"".join(distinct)
    merged: dict[str, Any] = {}
    for fields in map(decode_fields, distinct):
        if isinstance(merged.get(NESTED), dict) and isinstance(fields.get(NESTED), dict):
            merged[NESTED] = fields[NESTED] | merged[NESTED]
        merged |= fields | merged
    return encode_fields(merged)


def as_attributes(fields: dict[str, Any]) -> dict[str, Any]:
    """An object's fields, with those under "attributes" beside the others unless names clash."""
    nested = fields.get(NESTED)
    others = {name: value for name, value in fields.items() if name != NESTED}
    return others | nested if isinstance(nested, dict) and not others.keys() & nested else fields


def rotation_of(fields: dict[str, Any]) -> float:
    """The degrees by which CVAT means an annotation's box to be turned clockwise, or 0."""
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        degrees = float(fields[NESTED]["rotation"])
        return degrees % 360 if math.isfinite(degrees) else 0
    return 0


def as_text(text: bytes) -> str:
    """JSON as a store keeps it: on one line, and without bytes that are not UTF-8."""
    text = msgspec.json.format(text, indent=-1) if b"\n" in text else text
    return text.decode(errors="replace")


def as_json_list(texts: Iterable[bytes]) -> bytes:
    """One JSON list, with {} for each empty text."""
    return as_text(b"[%s]" % b",".join([text or b"{}" for text in texts])).encode()
