"""What the user has chosen of an input, and what the files that one argument names share."""

from dataclasses import dataclass, field
from typing import Any

from workflow.config import Config
from workflow.io.files import InputFile
from workflow.problems import Problem


@dataclass(frozen=True)
class Choices:
    """The options that decide which files one argument names. images: its `--images`."""

    format: str = "auto"
    split: str | None = None
    has_subset: bool = False
    images: InputFile | None = None
    config: Config = field(default_factory=Config)


@dataclass(frozen=True)
class Context:
    """What is known of some files besides their bytes. It goes to the workers with them.

    format: the name of the one that they have, or "auto". top: the folder that they were found in.
    split: the chosen one, unless choosing these files has settled that.
    images: the folder given as `--images`. subset: a list of the chosen split's images.
    shared: from a `FolderFormat`, which has paired each file with an image in `image_folder`.
    problems: what listing the files found.
    """

    format: str = "auto"
    top: InputFile | None = None
    split: str | None = None
    images: InputFile | None = None
    subset: InputFile | None = None
    shared: Any = None
    image_folder: InputFile | None = None
    problems: tuple[Problem, ...] = ()

    @property
    def is_paired(self) -> bool:
        return self.shared is not None

    def identity(self) -> str:
        """All of it that can change how a file is indexed."""
        folders = [each and each.path for each in (self.top, self.images, self.image_folder)]
        return ascii((self.format, self.split, self.shared, folders))


NO_CONTEXT = Context()
