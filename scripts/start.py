"""Set up ./.venv if need be, then run `mask-workflow` with these arguments, or the tests.

python scripts/start.py demo
python scripts/start.py test [--quick | --all] [PYTEST ARGUMENTS]
python scripts/start.py lint
python scripts/start.py gpu instances.json [--images N] [--rounds N]

--quick leaves out the slow tests. --all also installs the trainers, and runs their tests.
gpu runs the tests that need an NVIDIA GPU with CUDA 13, and then its benchmark.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
CHECKS = {
    "test": [["pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]],
}
TEST_FLAGS = {"--quick": ["-m", "not slow"], "--all": ["--require-torch"]}


def install(extras: str) -> None:
    """Install the project with these extras, unless that was done for this pyproject.toml."""
    stamp = ENVIRONMENT / f"installed-{extras or 'base'}"
    wanted = (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. This takes a few minutes, once.", file=sys.stderr)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True)
    run("pip", "install", "--quiet", "--editable", f".[{extras}]" if extras else ".", folder=ROOT)
    stamp.write_bytes(wanted)


def run(*module_and_arguments: str, folder: Path | None = None) -> None:
    if status := subprocess.call([PROGRAMS / "python", "-m", *module_and_arguments], cwd=folder):
        sys.exit(status)


def main(command: str = "--help", *arguments: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("mask-workflow needs Python 3.11 or later. Run this script with one.")
    extras = command if command in CHECKS else ""
    if command == "test":
        extras += ",test-torch" * ("--all" in arguments)
        arguments = tuple(part for each in arguments for part in TEST_FLAGS.get(each, [each]))
    install("test,bench,cuda13" if command == "gpu" else extras)
    if command in CHECKS:
        for check in CHECKS[command]:
            run(*check, *arguments, folder=ROOT)
    elif command == "gpu":
        benchmark = [PROGRAMS / "python", ROOT / "scripts" / "benchmark.py", command, *arguments]
        sys.exit(subprocess.call(benchmark))
    else:
        run("workflow", command, *arguments)
        print(f"\nThe mask-workflow and python commands are in {PROGRAMS}.", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
