"""Which epoch a loop is. The oracle is `epoch(n)` of a loader that has done nothing else."""

import pickle
from itertools import islice

import pytest
import scenes

from workflow import ConfigError, InputError, Loader

painted = scenes.painted


def draws(samples):
    return [(sample.index, sample.random.random()) for sample in samples]


@pytest.fixture(params=[0, 2], ids="{} threads".format)
def make(painted, request):
    def loader(state=None, batch_size=5, **options):
        made = Loader(painted, batch_size, collate=draws, threads=request.param, load=(), **options)
        if state:
            made.load_state_dict(state)
        return made

    return loader


def whole(loader):
    """A loop that fails, and does not hang, if it has no end."""
    return list(islice(loader, 50))


@pytest.fixture
def epochs(make):
    return [list(make().epoch(number)) for number in range(5)]


@pytest.mark.parametrize("batch_size", [5, 23])
def test_each_loop_is_the_next_epoch(make, batch_size):
    loader = make(batch_size=batch_size)
    for number in range(3):
        batches = whole(loader)
        assert batches == list(make(batch_size=batch_size).epoch(number))
        assert len(batches) == len(loader)


@pytest.mark.parametrize("taken", [2, 5])
def test_a_loop_that_is_left_early_is_an_epoch_too(make, epochs, taken):
    loader, held = make(), []
    for epoch in epochs:
        held.append(iter(loader))
        assert list(islice(held[-1], taken)) == epoch[:taken]


def test_set_epoch_and_epoch_choose_the_loop(make, epochs):
    loader = make()
    early = iter(loader)
    loader.set_epoch(3)
    assert whole(make(loader.state_dict())) == epochs[3]
    assert [whole(early), whole(loader)] == epochs[3:]
    assert [list(each) for each in [loader.epoch(1), loader.epoch(0)]] == [epochs[1], epochs[0]]
    assert whole(loader) == epochs[1]
    with pytest.raises(InputError, match="epoch"):
        loader.set_epoch(-1)


@pytest.mark.parametrize("taken", [0, 1, 3, 5])
def test_a_look_changes_nothing(make, epochs, taken):
    before = make()
    list(islice(before.epoch(1), taken))
    loader = make(state := before.state_dict())
    rest, following = (epochs[1][taken:], epochs[2]) if taken < 5 else epochs[2:4]
    assert next(iter(loader)) == next(iter(loader)) == rest[0]
    assert loader.state_dict() == state
    assert [whole(loader), whole(loader)] == [rest, following]


def test_a_look_leaves_other_loops_alone(make, epochs):
    loader = make()
    held = iter(loader)
    next(held)
    for done, batch in enumerate(islice(loader, 50), 1):
        next(iter(loader))
        held.close()
        assert batch == epochs[0][done - 1]
        assert list(make(loader.state_dict()).epoch(0)) == epochs[0][done:]
    assert whole(loader) == epochs[1]


def test_a_look_keeps_a_resume_by_number_and_in_validation(make, epochs):
    for options in ({}, {"shuffle": False}):
        before = make(**options)
        list(islice(before, 2))
        loader = make(before.state_dict(), **options)
        next(iter(loader)), next(loader.epoch(0))
        assert list(loader.epoch(0)) == list(make(**options).epoch(0))[2:]


def test_a_state_after_a_break_resumes_within_the_epoch(make, epochs):
    loader = make()
    list(islice(loader, 2))
    for resume in (lambda each: None, lambda each: each.set_epoch(0)):
        resume(resumed := make(loader.state_dict()))
        assert [whole(resumed), whole(resumed)] == [epochs[0][2:], epochs[1]]
    resumed = make(loader.state_dict())
    resumed.set_epoch(1)
    assert whole(resumed) == epochs[1]


@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_a_state_at_an_epochs_end_resumes_with_the_next(make, remainder):
    loader = make(remainder=remainder)
    *_, at_last_batch = (loader.state_dict() for _ in islice(loader, 50))
    after_loop, expected = loader.state_dict(), whole(loader)
    assert (at_last_batch["epoch"], after_loop["epoch"]) == (0, 1)
    for state in (at_last_batch, after_loop):
        assert whole(make(state, remainder=remainder)) == expected
        resumed, seen = make(state, remainder=remainder), []
        for number in range(state["epoch"], 2):
            resumed.set_epoch(number)
            seen += whole(resumed)
        assert seen == expected


def test_forever_goes_on_where_it_stopped(make, epochs):
    loader = make()
    seen = [batch for count in (3, 1, 4) for batch in islice(loader.forever(), count)]
    assert seen == epochs[0] + epochs[1][:3]
    assert whole(loader) == epochs[2]


def test_forever_refuses_to_repeat_nothing(make):
    for options in ({"transform": lambda _: None}, {"rank": 29, "world_size": 30}):
        with pytest.raises(InputError, match="to repeat"):
            next(make(shuffle=False, **options).forever())


def test_a_pickled_loader_counts_on_by_itself(make, epochs):
    loader = make()
    whole(loader)
    copy = pickle.loads(pickle.dumps(loader))
    assert whole(copy) == whole(loader) == epochs[1]


def test_ranks_are_found_when_they_are_used(make, monkeypatch):
    loader, dropping = make(), make(remainder="drop")
    monkeypatch.setenv("WORLD_SIZE", "5")
    monkeypatch.setenv("RANK", "3")
    assert (loader.rank, loader.world_size, len(loader)) == (3, 5, 1)
    assert whole(loader) == whole(make(rank=3, world_size=5))
    with pytest.raises(ConfigError, match="one step of 25"):
        whole(dropping)
