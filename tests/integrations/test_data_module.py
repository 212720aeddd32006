"""The data module in Lightning's Trainer. The oracle is `epoch(n)` of a plain loader."""

import importlib
import json
import os
import pickle
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import scenes
from trainers_page import run_example

import workflow
from workflow import Loader, training

torch = pytest.importorskip("torch")
pytest.importorskip("lightning")

from workflow.integrations.lightning import DataModule  # noqa: E402

painted = scenes.painted
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
QUIET = {
    "accelerator": "cpu", "logger": False, "enable_progress_bar": False,
    "enable_model_summary": False, "num_sanity_val_steps": 0,
}  # fmt: skip


def draws(samples):
    return [[sample.index, sample.random.random()] for sample in samples]


OPTIONS = {"collate": draws, "load": (), "seed": 3}


def fit(package, data, folder, checkpoint=None, **options):
    """Train for two epochs, with a checkpoint at each step. Returns each rank's batches."""

    class Recorder(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.BatchNorm1d(1)  # Ranks exchange its buffers in a forward pass.
            self.seen = {"train": [], "val": [], "test": []}

        def on_after_batch_transfer(self, batch, _):
            return {"from the model's hook": batch}

        def training_step(self, batch):
            self.seen["train"] += batch.values()
            return self.layer(torch.rand(2, 1)).sum()

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.seen["val"] += batch.values()

        def on_fit_end(self):
            (folder / f"{self.global_rank}.json").write_text(json.dumps(self.seen))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    saver = package.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=1, enable_version_counter=False
    )
    trainer = package.Trainer(max_epochs=2, callbacks=[saver], **QUIET | options)
    trainer.fit(Recorder(), data, ckpt_path=checkpoint)
    return [json.loads((folder / f"{n}.json").read_text()) for n in range(trainer.world_size)]


def two_epochs(dataset, size, **share):
    loader = Loader(dataset, size, **OPTIONS | share)
    return [*loader.epoch(0), *loader.epoch(1)]


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request):
    return importlib.import_module(request.param)


def test_epochs_advance_and_a_checkpoint_resumes_within_one(package, painted, tmp_path):
    data = pickle.loads(pickle.dumps(DataModule(painted.location, painted, 8, **OPTIONS)))
    assert data.classes == painted.classes
    [seen] = fit(package, data, tmp_path)
    assert seen["train"] == two_epochs(painted, 8)
    assert seen["val"] == 2 * list(Loader(painted, 8, False, **OPTIONS))
    for step in (3, 4, 5, 1):  # Each run writes the later checkpoints again. An epoch has three.
        [resumed] = fit(package, data, tmp_path, tmp_path / f"step={step}.ckpt")
        assert resumed["train"] == seen["train"][step:]


def test_an_epoch_that_a_limit_ends_is_not_continued(package, painted, tmp_path):
    data = DataModule(painted, painted, 4, **OPTIONS)
    [seen] = fit(package, data, tmp_path, limit_train_batches=2)
    whole = two_epochs(painted, 4)
    assert seen["train"] == whole[:2] + whole[6:8]
    for step in (3, 2, 1):
        [resumed] = fit(
            package, data, tmp_path, tmp_path / f"step={step}.ckpt", limit_train_batches=2
        )
        assert resumed["train"] == seen["train"][step:]


def test_the_seed_is_lightnings_and_then_the_checkpoints(package, painted, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ.pop("PL_GLOBAL_SEED", None)
    data = DataModule(painted, collate=draws, load=())
    assert fit(package, data, tmp_path)[0]["train"] == two_epochs(painted, 8, seed=0)
    package.seed_everything(5)
    expected = two_epochs(painted, 8, seed=5)
    assert fit(package, data, tmp_path)[0]["train"] == expected
    package.seed_everything(6)
    assert fit(package, data, tmp_path, tmp_path / "step=1.ckpt")[0]["train"] == expected[1:]
    assert fit(package, DataModule(painted, **OPTIONS), tmp_path)[0]["train"] == two_epochs(
        painted, 8
    )


def test_overfit_batches_repeats_the_first(package, painted, tmp_path):
    [seen] = fit(package, DataModule(painted, painted, **OPTIONS), tmp_path, overfit_batches=2)
    assert seen["train"] == 2 * two_epochs(painted, 8)[:2]
    assert seen["val"] == 2 * list(Loader(painted, 8, False, **OPTIONS))[:2]


def test_there_may_be_several_validation_sets(package, painted, tmp_path):
    one, other = painted[:2], painted[:9]
    for sets in ([one, other], {"one": one, "other": other}):
        [seen] = fit(package, DataModule(painted, sets, **OPTIONS), tmp_path)
        assert list(map(len, seen["val"])) == 2 * [2, 8, 1]


def test_what_would_mislead_is_refused_before_a_step(package, painted, tmp_path, build):
    other = build(scenes.document(((8, 8), [])))
    with pytest.raises(workflow.InputError, match="Label 1 is 'class 7'"):
        fit(package, DataModule(painted, test=other, **OPTIONS), tmp_path)
    steps = {"transform": training.Normalise(100), "val_transform": training.Resize(8, 8)}
    with pytest.raises(workflow.ConfigError, match="same Normalise"):
        fit(package, DataModule(painted, painted, **OPTIONS | steps), tmp_path)
    assert not list(tmp_path.glob("*.ckpt"))
    fit(package, DataModule(painted, **OPTIONS), tmp_path)
    with pytest.raises(workflow.InputError, match="checkpoint's classes"):
        fit(package, DataModule(other, **OPTIONS), tmp_path, tmp_path / "step=3.ckpt")


def test_each_stage_reads_its_own_store_or_is_left_out(package, painted, tmp_path, client):
    other = scenes.painted_store(tmp_path, client, images=3)
    data = DataModule(painted, test=other, predict=other.location, **OPTIONS)
    assert fit(package, data, tmp_path)[0]["val"] == []

    class Echo(package.LightningModule):
        def predict_step(self, batch):
            return [index for index, _ in batch]

        def test_step(self, batch):
            self.log("images", len(batch), batch_size=1, reduce_fx="sum")

    trainer = package.Trainer(**QUIET)
    assert trainer.predict(Echo(), data) == [[0, 1, 2]]
    assert trainer.test(Echo(), data, verbose=False) == [{"images": 3}]


def test_two_devices_get_disjoint_shares(painted, tmp_path):
    """In a new process, which is safe to fork. One rank has a validation batch more."""
    environment = {"MASTER_ADDR": "127.0.0.1", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, __file__, painted.location, tmp_path]
    subprocess.run(command, env=os.environ | environment, check=True, timeout=300)
    whole, resumed = json.loads((tmp_path / "runs.json").read_text())
    for rank in (0, 1):
        assert whole[rank]["train"] == two_epochs(painted, 11, rank=rank, world_size=2)
        assert resumed[rank]["train"] == whole[rank]["train"][3:]
    first = [index for seen in whole for index, _ in seen["train"][0]]
    assert len(set(first)) == 22
    assert [len(seen["val"]) for seen in whole] == [4, 2]
    validated = [index for seen in whole for batch in seen["val"] for index, _ in batch]
    assert sorted(validated) == sorted(2 * list(range(23)))


def test_the_manuals_example_runs(painted, tmp_path, monkeypatch):
    lightning, sizes = importlib.import_module("lightning"), []

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            sizes.append(len(batch.targets))

        def configure_optimizers(self):
            return None

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lightning, "Trainer", partial(lightning.Trainer, **QUIET))
    for name in ("train.zarr", "val.zarr"):
        shutil.copytree(painted.location, name)
    run_example("integrations.lightning ", model=Model())
    assert sum(sizes) == 23


def test_mistakes_are_explained(painted, build):
    with pytest.raises(workflow.ConfigError, match="Trainer decides rank"):
        DataModule(painted, rank=0)
    with pytest.raises(workflow.ConfigError, match=r"num_workers\. Give threads="):
        DataModule(painted, num_workers=2)
    with pytest.raises(workflow.ConfigError, match=r"workflow\.concat"):
        DataModule([painted, painted])
    other = build(scenes.document(((8, 8), [])))
    with pytest.raises(workflow.InputError, match="Label 1 is 'class 7'"):
        DataModule(painted, painted, test=other).test_dataloader()


if __name__ == "__main__":
    import lightning.pytorch

    store, folder = sys.argv[1], Path(sys.argv[2])

    class SeededByRank(DataModule):
        def setup(self, stage):
            lightning.seed_everything(OPTIONS["seed"] + self.trainer.global_rank)
            super().setup(stage)

    data = SeededByRank(store, store, 11, **OPTIONS | {"seed": None})
    options = {"devices": 2, "strategy": "ddp_fork"}
    runs = [
        fit(lightning.pytorch, data, folder, checkpoint, **options)
        for checkpoint in (None, folder / "step=3.ckpt")
    ]
    (folder / "runs.json").write_text(json.dumps(runs))
