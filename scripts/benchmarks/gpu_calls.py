"""Time the host's share of each operator's call on CUDA tensors, without a GPU.

Launches do nothing, and tensors are the CPU's. `gpu` times the same calls on a real device.
"""

import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from benchmarks.measuring import print_machine

from workflow import gpu, ops
from workflow.ops import repeated_calls

CALLS, ROUNDS = 100, 15


def operator_calls(device: str) -> dict[str, tuple[Callable, tuple, dict]]:
    """Each operator with its arguments and options, for 2 images of 8 objects and 128 RoIs."""
    corners = np.random.default_rng(0).uniform(0, 30, (2, 264, 2))
    boxes = torch.tensor(np.dstack([corners, corners + 20]), dtype=torch.float32).to(device)
    truth, rois, deltas = (part.contiguous() for part in boxes.split([8, 128, 128], 1))
    matches = torch.ones(2, 128, dtype=torch.int64).to(device)
    labels, bitmaps = matches[:, :8].clone(), torch.ones(2, 8, 64, 64, dtype=torch.bool).to(device)
    runs = ops.MaskRuns(torch.zeros(32, dtype=torch.int64).to(device), bitmaps.shape)
    dense = {"num_rois": 128, "num_classes": 81, "mask_size": 28}
    return {
        "mask_targets, runs": (ops.mask_targets, (rois, runs, matches), {}),
        "mask_targets, bitmaps": (ops.mask_targets, (rois, bitmaps, matches), {}),
        "mrcnn_mask_target": (ops.mrcnn_mask_target, (rois, bitmaps, matches, matches + 1), dense),
        "box_encode": (ops.box_encode, (matches.to(torch.int8), matches, rois, truth), {}),
        "box_decode": (ops.box_decode, (deltas, rois), {}),
        "box_iou": (ops.box_iou, (truth, rois), {}),
        "match": (ops.match, (truth, rois), {}),
        "match, low quality": (ops.match, (truth, rois, 0.3, 0.7, True), {}),
        "ssd_match": (ops.ssd_match, (truth, rois), {}),
        "box_encoder": (ops.box_encoder, (truth, labels, rois[0]), {}),
        "balanced_sample": (ops.balanced_sample, (matches,), {"seed": 0}),
        "bipartite_matching": (ops.bipartite_matching, (truth,), {"threshold": 0.1}),
    }


def print_call_times(calls: dict, finish: Callable[[], object]) -> None:
    """finish: empties the device's queue, so that no launch has to wait for room in it."""
    print("The host's time for a call, in µs: with shapes seen before, and with new ones")
    best = {name: [np.inf, np.inf] for name in calls}
    for _ in range(ROUNDS):
        for name, (operator, arguments, options) in calls.items():
            for is_new in (0, 1):
                for _ in range(2):
                    operator(*arguments, **options)
                finish()
                started = time.thread_time()
                for _ in range(CALLS):
                    if is_new:
                        repeated_calls.REPLAYS.clear()
                    operator(*arguments, **options)
                best[name][is_new] = min(best[name][is_new], time.thread_time() - started)
    for name, (seen, new) in best.items():
        print(f"    {seen / CALLS * 1e6:5.0f} {new / CALLS * 1e6:5.0f}  {name}", flush=True)


def stub_the_gpu() -> None:
    sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
    import host_gpu

    host_gpu.install()
    gpu.open_gpu().start = lambda *arguments: None
    torch.Tensor.is_cuda, torch.Tensor.get_device = True, lambda tensor: 0
    torch.cuda.device, torch._C._cuda_getCurrentRawStream = nullcontext, abs
    device = gpu.open_for_torch(0)
    device.device = device.xp._device = torch.device("cpu")
    device.checked |= {"boxes", "targets"}

    def staging(shape: tuple, dtype: type) -> tuple:
        array = device.empty(shape, dtype)
        return array.owner.numpy(), lambda: array

    device.staging = staging


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_machine()
    stub_the_gpu()
    print_call_times(operator_calls("cpu"), lambda: None)
