"""Index small inputs as if they were large, and see what the workers would then load."""

import json
import tempfile

import numpy as np

from workflow.annotations.index.large_files import Cutting
from workflow.config import load_config
from workflow.io.scratch import Scratch
from workflow.tasks import inputs
from workflow.tasks.plan import Plan


class OneProcess:
    """`Workers` without a cluster. tasks: the name of each that was run."""

    def __init__(self, folder):
        self._scratch, self.tasks = Scratch(str(folder), None, "test").opened(), []

    def scratch(self):
        return self._scratch

    def map(self, task, arguments, sizes, stage=""):
        for each in arguments:
            self.tasks.append(task.__name__)
            yield task(*each)


def cut_finely(monkeypatch, block=64, task=256, **others):
    """Every file is then large, unless `large` is given."""
    monkeypatch.setattr(inputs, "CUTTING", Cutting(block, **{"large": 0, "task": task} | others))


def load(files, config=None):
    """Returns all images' batch as plain values, and the number of ranges that were indexed."""
    settings = load_config({"objects.invalid": "skip"} if config is None else config)
    with tempfile.TemporaryDirectory() as folder:
        workers, given = OneProcess(folder), inputs.Inputs(files, None, None, settings, None)
        plan = Plan.make(given.read(workers), settings, given.locator, workers)
        batch = plan.source(plan.images, with_strays=True).load()
    annotations = batch.annotations
    values = {
        name: np.nan_to_num(each, nan=-7).tolist()
        for name, each in annotations.arrays().items()
        if isinstance(each, np.ndarray) and name != "attachment"
    }
    values |= {
        "ids": json.loads(annotations.ids.as_list()),
        "pieces": [
            json.loads(annotations.pieces.text(k) or "null") for k in range(len(annotations))
        ],
        "attachments": [batch.attachments[k].file.name for k in annotations.attachment if k >= 0],
        "images": (batch.images.ids, batch.images.file_names, batch.images.heights.tolist()),
        "problems": batch.problems,
        "plan": (plan.classes(), plan.has_masks, plan.layout()),
    }
    return values, workers.tasks.count("index_range")


def stored_bytes(store):
    files = (file for file in store.rglob("*") if file.is_file())
    return {file.relative_to(store).as_posix(): file.read_bytes() for file in files}
