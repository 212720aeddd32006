"""Choose one of an input's splits, such as train and val, which never merge unasked."""

import re
from collections.abc import Callable, Iterable, Mapping

from workflow.errors import InputError
from workflow.io.files import shared_folders

_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SPLIT = re.compile(r"(?<![a-z])(trainval|train|val|test)(?:ing|id|idation)?(?![a-z])")


class OtherSplits(InputError):
    """An input has splits, but not the chosen one."""


def splits_named_in(path: str) -> tuple[str, ...]:
    """Which of train, val, trainval and test a path mentions, in order."""
    return tuple(dict.fromkeys(_SPLIT.findall(_HUMP.sub(" ", path).lower())))


def plain_split(name: str) -> str:
    """The form in which splits are compared: `Validation` and `valid` are `val`."""
    usual = _SPLIT.fullmatch(name := name.strip().lower())
    return usual[1] if usual else name


def choose_split(
    place: str, splits: Mapping[str, object], chosen: str | None, remedy: str = ""
) -> str | None:
    """The name of the split to read; None if there are none.

    splits: for each name, its images, as a set; or, as text, where they are listed.
    Without `chosen`, there must be only one, under however many names.
    remedy: another way out, for the message.
    """
    if chosen is not None:
        names = [chosen] if chosen in splits else []
        names = names or [name for name in splits if plain_split(name) == plain_split(chosen)]
        if not names:
            raise _no_such_split(place, chosen, list(splits))
    else:
        names = list(splits)
    if any(splits[name] != splits[names[0]] for name in names):
        listed = (
            f"{name} ({where})" if isinstance(where := splits[name], str) else name
            for name in sorted(names)
        )
        raise InputError(
            f"{place}: this holds several splits, which would leak into one another: "
            f"{', '.join(listed)}. Choose one with --split{remedy}."
        )
    return names[0] if names else None


def require_named_split(place: str, path: str, chosen: str | None) -> None:
    """What has no splits inside must be named after the chosen one, or be in such a folder."""
    if chosen is not None:
        ending = "/".join(path.split("/")[-2:])
        if plain_split(chosen) not in splits_named_in(ending):
            raise _no_such_split(place, chosen, [])


def _no_such_split(place: str, chosen: str, names: list[str]) -> InputError:
    remedy = f"Choose from: {', '.join(sorted(names))}" if names else "Leave --split out"
    return (OtherSplits if names else InputError)(f"{place}: it has no split {chosen!r}. {remedy}.")


def splits_by_path(
    place: str, paths: Callable[[], Iterable[str]], chosen: str | None
) -> Callable[[str], bool] | None:
    """Choose among the splits that paths mention. Returns a test for a path of the chosen one.

    It is None if none is chosen, or the paths mention none. paths: gives them anew each time.
    """
    start = shared_folders(min(paths()), max(paths()))
    examples: dict[tuple[str, ...], str] = {}
    for path in paths():
        if mentioned := splits_named_in(path[start:]):
            examples.setdefault(mentioned, path[start:])
    if len(set(map(frozenset, examples))) < 2 and (chosen is None or not examples):
        return None
    # What all paths mention, as in trainval2017/instances_val2017.json, tells none apart.
    common = set.intersection(*map(set, examples))
    splits = {each: next((n for n in each if n not in common), each[-1]) for each in examples}
    if len(examples) == 1 and plain_split(str(chosen)) not in splits.values():
        return None  # The files themselves may name splits.
    places = {splits[each]: path for each, path in reversed(examples.items())}
    name = choose_split(place, places, chosen, ", or give its files or its folder")
    if chosen is None:
        return None
    return lambda path: splits.get(splits_named_in(path[start:])) == name
