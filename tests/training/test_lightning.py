"""A plain loader in Lightning's Trainer. The oracle is `epoch(n)` of another loader."""

import pytest
import scenes

from workflow import Loader

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
painted = scenes.painted
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


def draws(samples):
    return [[sample.index, sample.random.random()] for sample in samples]


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.weight, self.make_loader = torch.nn.Parameter(torch.ones(())), make_loader
        self.trained, self.validated = [], []

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        return self.make_loader(shuffle=False)

    def on_train_start(self):
        next(iter(self.trainer.train_dataloader))  # As a callback that logs some images does.

    def training_step(self, batch):
        self.trained.append(batch)
        return self.weight**2

    def validation_step(self, batch):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.fixture
def make(painted):
    return lambda size=8, **options: Loader(painted, size, collate=draws, load=(), **options)


def stream(loader, taken=None):
    return [batch for number in range(3) for batch in list(loader.epoch(number))[:taken]]


def fit(make, checkpoint=None, callbacks=(), **options):
    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False,
        enable_checkpointing=bool(callbacks), callbacks=list(callbacks), **options,
    )  # fmt: skip
    trainer.fit(model := Recorder(make), ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (8, {}),
        (23, {}),
        (8, {"limit_train_batches": 1}),
        (8, {"limit_train_batches": 2}),
        (8, {"reload_dataloaders_every_n_epochs": 1}),
    ],
)
def test_epochs_advance_and_validation_repeats(make, size, options):
    model = fit(lambda **each: make(size, **each), max_epochs=3, **options)
    assert model.trained == stream(make(size), options.get("limit_train_batches"))
    validation = list(make(size, shuffle=False))
    assert model.validated == validation[:2] + 3 * validation


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}], ids=str)
@pytest.mark.parametrize(
    "when",
    [
        {"every_n_train_steps": 1},
        {"save_on_train_epoch_end": True},
        {"save_on_train_epoch_end": False},
    ],
    ids=str,
)
def test_every_checkpoint_resumes_with_the_next_batch(make, tmp_path, when, limit):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    expected = stream(make())
    assert fit(make, callbacks=[saver], **limit).trained == expected
    for step in range(1, 7) if "every_n_train_steps" in when else (3, 6):
        assert fit(make, tmp_path / f"step={step}.ckpt", **limit).trained == expected[step:]


def test_a_run_that_max_steps_stopped_goes_on_exactly(make, tmp_path):
    seen, checkpoint = [], None
    for steps in (1, 3, 5, 9):
        model = fit(make, checkpoint, max_steps=steps)
        model.trainer.save_checkpoint(checkpoint := tmp_path / f"{steps}.ckpt")
        seen += model.trained
    assert seen == stream(make())
