"""Run an example of docs/trainers.md, which needs a test to make its model small."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "trainers.md"


def run_example(containing, **variables):
    """Run the one example with this text, and return its variables."""
    blocks = re.findall(r"```py\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    [code] = [block for block in blocks if containing in block]
    assert len(code.splitlines()) < 10
    exec(code, variables)
    return variables
