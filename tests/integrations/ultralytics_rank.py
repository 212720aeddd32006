"""One of two ranks of Ultralytics' DDP loop, on the CPU. It writes down the images that it gets.

Ultralytics starts DDP only on accelerators, so the process group and the wrapper are made here,
and the last validation, which asks for the current GPU, is left out.
"""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from workflow.integrations.ultralytics import SegmentationTrainer

settings, rank, seen = json.loads(sys.argv[1]), int(os.environ["RANK"]), defaultdict(list)
folder = Path(settings["project"])


class OnTheCpu(DistributedDataParallel):
    def __init__(self, module, device_ids, **options):
        super().__init__(module, **options)


class Trainer(SegmentationTrainer):
    def _setup_ddp(self):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = torch.distributed.FileStore(str(folder / "group"), 2)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)

    def preprocess_batch(self, batch):
        seen[f"train {self.epoch}"] += batch["im_file"]
        return super().preprocess_batch(batch)

    def get_validator(self):
        validator = super().get_validator()

        def preprocess(batch, original=validator.preprocess):
            seen[f"val {self.epoch}"] += batch["im_file"]
            return original(batch)

        validator.preprocess = preprocess
        return validator

    def final_eval(self):
        if rank == 0:
            seen["objects"] = int(self.validator.metrics.nt_per_class.sum())


torch.nn.parallel.DistributedDataParallel = OnTheCpu
trainer = Trainer(overrides=settings | {"exist_ok": True})
trainer.world_size = 2
trainer.train()
(folder / f"{rank}.json").write_text(json.dumps(seen))
