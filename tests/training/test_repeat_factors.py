"""selection="repeat-factor", against the rule in LVIS's paper."""

import math

import numpy as np
import pytest
from documents import document, rectangle

from workflow import ConfigError, Loader, training

CLASSES = [[1]] * 20 + [[1, 2]] * 5 + [[2, 3], [3, 3], [4], []]
THRESHOLD = 0.4
OPTIONS = {"selection": "repeat-factor", "repeat_threshold": THRESHOLD, "threads": 0, "load": []}


@pytest.fixture
def dataset(build):
    scenes = [((4, 4), [rectangle(0, 0, 2, 2, category_id=c) for c in own]) for own in CLASSES]
    scenes[0][1].append(rectangle(0, 0, 2, 2, category_id=4, iscrowd=1))
    return build(document(*scenes, categories=(1, 2, 3, 4)))


def indices(batches):
    return [sample.index for batch in batches for sample in batch]


def test_images_repeat_by_their_rarest_class_in_epochs_of_one_length(dataset):
    shares = {c: sum(c in own for own in CLASSES) / len(CLASSES) for c in (1, 2, 3, 4)}
    factors = np.array(
        [max([1] + [math.sqrt(THRESHOLD / shares[c]) for c in own]) for own in CLASSES]
    )
    loader = Loader(dataset, 1, **OPTIONS)
    counts = np.array([np.bincount(indices(loader)) for _ in range(150)])
    assert set(counts.sum(axis=1)) == {len(loader)} == {round(factors.sum())}
    assert ((counts >= np.floor(factors)) & (counts <= np.ceil(factors))).all()
    assert abs(counts.mean(axis=0) - factors).max() < 0.15
    plain = Loader(dataset, 1, selection="repeat-factor", threads=0, load=[])
    assert sorted(order := indices(plain)) == list(range(len(CLASSES))) != order


def test_ranks_and_resuming_give_the_same_epoch(dataset):
    whole = indices(Loader(dataset, 5, **OPTIONS).epoch(2))
    ranks = [indices(Loader(dataset, 1, rank=r, world_size=2, **OPTIONS).epoch(2)) for r in (0, 1)]
    assert np.transpose(ranks).ravel().tolist()[: len(whole)] == whole
    loader = Loader(dataset, 2, **OPTIONS)
    for done, _ in enumerate(loader.epoch(2), 1):
        (resumed := Loader(dataset, 3, **OPTIONS)).load_state_dict(loader.state_dict())
        assert indices(resumed.epoch(2)) == whole[2 * done :]
    with pytest.raises(ConfigError, match="repeat_threshold"):
        Loader(dataset, **OPTIONS | {"repeat_threshold": 0.5}).load_state_dict(loader.state_dict())
    train, validation = training.loaders(dataset, dataset, 1, **OPTIONS)
    assert (len(train), len(validation)) == (len(whole), len(CLASSES))


def test_a_bad_threshold_is_refused(dataset):
    changes = [{"repeat_threshold": value} for value in (0, 1.5, "0.1", math.nan)]
    for change in [*changes, {"selection": "shuffled"}]:
        with pytest.raises(ConfigError, match="repeat_threshold"):
            Loader(dataset, **OPTIONS | change)
