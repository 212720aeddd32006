"""Replay a call on CUDA tensors whose shapes, dtypes and options have been seen before."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from workflow import gpu
from workflow.ops.gpu_arrays import RECORDER
from workflow.ops.mask_runs import MaskRuns

Operator = TypeVar("Operator", bound=Callable[..., Any])

# For each operator and description of its arguments: a Replay, None if it has none, or _SEEN_ONCE.
REPLAYS: dict[tuple, Any] = {}
_MOST_KEYS = 8192
_SEEN_ONCE = object()  # Recording takes time, which shapes that never return would not repay.


def replayed(operator: Operator) -> Operator:
    """Decorate an operator. See `workflow.gpu.replays`."""

    @wraps(operator)
    def call(*arguments: Any, **options: Any) -> Any:
        if not (arguments and getattr(arguments[0], "is_cuda", False)):
            return operator(*arguments, **options)
        device, torch = gpu.open_for_torch(arguments[0].get_device()), sys.modules["torch"]
        parts, tensors, others = [operator, device, *options], [], []
        for value in (*arguments, *options.values()):
            if type(value) is MaskRuns:
                parts.append(value.shape)
                value = value.words
            if isinstance(value, torch.Tensor):
                parts += value.shape, value.dtype, value.get_device(), value.is_contiguous()
                tensors.append(value)
            else:
                parts += type(value), value
                others.append(value)
        try:
            replay = REPLAYS.get(key := tuple(parts), key)
        except TypeError:  # An argument is a list or a host array.
            replay = None
        if replay is key:
            if len(REPLAYS) >= _MOST_KEYS:
                REPLAYS.clear()
            outcome = operator(*arguments, **options)
            REPLAYS[key] = _SEEN_ONCE if all(map(_is_constant, others)) else None
            return outcome
        if replay is not _SEEN_ONCE:
            return replay(tensors) if replay else operator(*arguments, **options)
        from workflow.gpu.replays import Recorder

        token = RECORDER.set(recorder := Recorder(device, tensors))
        try:
            outcome = operator(*arguments, **options)
        finally:
            RECORDER.reset(token)
        REPLAYS[key] = recorder.replay(outcome)
        return outcome

    return cast(Operator, call)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, int | float | str)
