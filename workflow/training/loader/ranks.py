"""Find this process's rank and world size in a distributed launch."""

import os
import sys

from workflow.errors import ConfigError
from workflow.ops.arrays import Call


def check_rank(rank: int | None, world_size: int | None) -> tuple[int | None, int | None]:
    """Check whichever of the two is given."""
    call = Call("Loader")
    if world_size is not None:
        world_size = call.integer("world_size", world_size, 1)
    if rank is not None:
        rank = call.integer("rank", rank, 0, *([world_size - 1] if world_size else []))
    return rank, world_size


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in whichever is None from torch's process group, or else from RANK or WORLD_SIZE.

    Alone, a process is rank 0 of 1.
    """
    group_rank, group_size = _from_torch()
    if world_size is None:
        world_size = group_size or _from_environment("WORLD_SIZE")
    if rank is None and world_size != 1:
        rank = group_rank if group_size and world_size == group_size else _from_environment("RANK")
    if world_size is None and rank:
        raise ConfigError(f"Loader: this is rank {rank}. Give world_size too, or set WORLD_SIZE.")
    rank, world_size = check_rank(rank, world_size)
    if rank is None and world_size not in (None, 1):
        raise ConfigError(
            f"Loader: there are {world_size} ranks, which would all get the same batches. Give "
            "rank too, set RANK, or start torch's process group first."
        )
    return rank or 0, world_size or 1


def default_threads() -> int:
    """This rank's share of the cores. Past eight, the Python between kernels is the limit."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(max(cores // (_from_environment("LOCAL_WORLD_SIZE") or 1), 1), 8)


def _from_torch() -> tuple[int, int] | tuple[None, None]:
    """The process group's rank and size. `torch.multiprocessing.spawn` sets no variables."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None, None


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ConfigError(f"Loader: {name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text) if text else None
