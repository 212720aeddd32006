"""Examples of the manual that need a model, which their tests supply."""

import re
from pathlib import Path


def trainer_example(module):
    """The first `py` block of the page for trainers that imports this integration."""
    page = (Path(__file__).parents[2] / "docs" / "trainers.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    return next(block for block in blocks if f"workflow.integrations.{module} " in block)
