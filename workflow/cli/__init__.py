"""The `mask-workflow` command."""

from workflow.cli.commands import main

__all__ = ["main"]
