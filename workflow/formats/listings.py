"""List the files of a data set's folder."""

import glob
import posixpath

from workflow.io.files import InputFile, shared_folders

MAC_FOLDER = "__MACOSX"  # Finder's zips have a file in it for each real one.


def is_hidden(path: str, top: str) -> bool:
    """Whether a file or folder on the way from `top`, which ends in a slash, is a hidden one."""
    if "/." not in "/" + path and MAC_FOLDER not in path:
        return False
    below = "/" + path[shared_folders(path, top) :]
    return "/." in below or f"/{MAC_FOLDER}/" in below


def folder_of_pattern(given: InputFile) -> InputFile:
    """A folder itself; or, for a glob, the deepest folder that holds all that it can match."""
    path = given.path
    if glob.has_magic(path) and not given.exists():
        while glob.has_magic(path):
            path = posixpath.dirname(path)
    return given.sibling(path) if path != given.path else given
