"""Counts, lists and users' text, as messages show them."""

import unicodedata

_NAMED = 5


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(texts: list[str]) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(texts) - _NAMED:,} more" if len(texts) > _NAMED else ""
    return ", ".join(texts[:_NAMED]) + more


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in ("Cc", "Cs") else each for each in text
    )
