import json
import pickle
import threading
import time
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
import scenes
from documents import document, rectangle
from numpy.testing import assert_array_equal
from scenes import geometry_of

import workflow
from workflow import ConfigError, InputError, Loader, training

COUNT = 23
painted = scenes.painted


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


def indices(samples):
    return [sample.index for sample in samples]


def draws(samples):
    return [(sample.index, sample.random.random()) for sample in samples]


def flat(batches):
    return [item for batch in batches for item in batch]


def ranks(dataset, world_size, *arguments, **options):
    options = {"collate": indices, "threads": 0, "load": (), **options}
    return [
        Loader(dataset, *arguments, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


def test_the_defaults(painted):
    batches = list(Loader(painted).epoch(3))
    assert [len(batch) for batch in batches] == [8, 8, 7]
    assert sorted(indices(flat(batches))) == list(range(COUNT)) != indices(flat(batches))
    sample = batches[0][0]
    assert "image" in vars(sample)
    assert_array_equal(sample.image, painted[sample.index].image)


def test_forever_is_endless_and_reshuffled(painted):
    [loader] = ranks(painted, 1)
    endless = list(islice(loader.forever(), 3 * len(loader)))
    epochs = [list(loader.epoch(epoch)) for epoch in range(3)]
    assert endless == flat(epochs)
    assert epochs[0] != epochs[1] != list(ranks(painted, 1, seed=1)[0].epoch(0))


def test_validation_is_in_order_each_time(painted):
    [loader] = ranks(painted, 1, 10, False)
    next(iter(loader))
    assert list(loader) == list(loader) == [[*range(10)], [*range(10, 20)], [20, 21, 22]]


def test_batches_do_not_depend_on_threads_or_their_size(painted):
    def images(batch_size, threads):
        options = {"transform": "ssd300-voc", "collate": training.SsdCollation()}
        batches = list(Loader(painted, batch_size, threads=threads, **options).epoch(1))
        return np.concatenate([batch.images for batch in batches])

    assert_array_equal(images(4, 0), images(4, 3))
    assert_array_equal(images(4, 0), images(7, 1))


def test_each_position_has_its_own_draws(painted):
    [loader] = ranks(painted, 1, selection="sequential", collate=draws)
    assert len({draw for _, draw in flat(islice(loader.forever(), 6))}) == 2 * COUNT


def test_a_samples_generator_spawns_and_pickles(painted):
    [loader] = ranks(painted, 1, 1, collate=None)
    [[sample], [again]] = (next(loader.epoch(0)) for _ in range(2))
    copy = pickle.loads(pickle.dumps(again.random))

    def family(random):
        return [each.random() for each in (random, *random.spawn(2), *random.spawn(1))]

    drawn = family(sample.random)
    assert drawn == family(copy) and len(set(drawn)) == 4


def test_the_order_is_the_one_that_saved_states_count_in(painted):
    assert next(ranks(painted, 1, seed=5)[0].epoch(2)) == [0, 4, 19, 13, 16, 21, 1, 7]


def keep_some(sample):
    return [None, sample, (sample, sample)][sample.random.choice(3, p=[0.6, 0.2, 0.2])]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"remainder": "drop", "group_by_aspect": True},
        {"selection": "pairs", "remainder": "fill"},
        {"selection": "class-balanced", "transform": keep_some, "threads": 2},
    ],
)
@pytest.mark.parametrize("walk", [lambda one: islice(one.forever(), 14), lambda one: one.epoch(2)])
def test_restoring_at_every_step_gives_the_same_remainder(painted, options, walk):
    def make():
        return ranks(painted, 2, 2, collate=draws, seed=5, **options)[1]

    loader = make()
    steps = [(batch, json.dumps(loader.state_dict())) for batch in walk(loader)]
    for done, (_, state) in enumerate(steps, 1):
        restored = make()
        restored.load_state_dict(json.loads(state))
        rest = list(walk(restored))
        assert rest[: len(steps) - done] == [batch for batch, _ in steps[done:]]
        assert len(rest) in (len(steps) - done, 14)


def test_resuming_on_another_world_size(painted):
    whole = flat(ranks(painted, 1, collate=draws)[0].epoch(4))
    before = ranks(painted, 2, 2, collate=draws)
    seen = flat(flat(zip(*(islice(loader.epoch(4), 2) for loader in before), strict=True)))
    after = ranks(painted, 3, 4, collate=draws)
    for loader in after:
        loader.load_state_dict(before[1].state_dict())
    seen += flat(flat(zip(*(loader.epoch(4) for loader in after), strict=True)))
    assert seen == whole


def test_a_state_of_another_order_is_refused(painted):
    state = Loader(painted, seed=1).state_dict()
    with pytest.raises(ConfigError, match="seed = 1"):
        Loader(painted).load_state_dict(state)
    with pytest.raises(ConfigError, match="lacks"):
        Loader(painted).load_state_dict({})


@pytest.mark.parametrize("world_size", [1, 2, 5, 30])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_ranks_share_an_epoch(painted, world_size, batch_size):
    step = world_size * batch_size
    totals = {"pad": -(-COUNT // world_size) * world_size, "fill": -(-COUNT // step) * step}
    for remainder, total in (totals | {"drop": COUNT // step * step}).items():
        if total == 0:
            continue
        loaders = ranks(painted, world_size, batch_size, remainder=remainder)
        shares = [list(loader.epoch(0)) for loader in loaders]
        assert len({tuple(map(len, share)) for share in shares}) == 1
        assert all(shares[0]) and len(shares[0]) == len(loaders[0])
        seen = flat(flat(shares))
        assert (len(seen), len(set(seen))) == (total, min(total, COUNT))
    loaders = ranks(painted, world_size, batch_size, False)
    assert sorted(flat(flat(loaders))) == list(range(COUNT))
    assert [len(list(loader)) for loader in loaders] == list(map(len, loaders))
    for loader in ranks(painted, world_size, batch_size, False, replicate=True):
        assert flat(loader) == list(range(COUNT))


def test_ranks_come_from_the_environment(painted, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ConfigError, match="same batches"):
        len(Loader(painted))
    monkeypatch.setenv("RANK", "2")
    assert list(Loader(painted, collate=indices).epoch(0)) == list(ranks(painted, 3)[2].epoch(0))
    assert Loader(painted, world_size=1).rank == 0
    monkeypatch.delenv("WORLD_SIZE")
    with pytest.raises(ConfigError, match="world_size"):
        next(iter(Loader(painted)))


def test_a_transform_gives_none_or_several(painted):
    def repeat(sample):
        return (sample for _ in range(sample.index % 3))

    [loader] = ranks(painted, 1, 1, False, transform=repeat)
    assert list(islice(loader, 3)) == [[1], [2, 2], [4]]
    [loader] = ranks(painted, 1, 3, False, transform=lambda s: (s.index, "x"), collate=None)
    assert next(iter(loader)) == [(0, "x"), (1, "x"), (2, "x")]


def test_filtering_leaves_no_training_rank_an_empty_batch(painted):
    for loader in ranks(painted, 3, 2, transform=lambda s: s if s.index == 7 else None):
        assert [set(batch) for batch in loader.epoch(0)] == [{7}] * 4
    with pytest.raises(InputError, match="no sample for any of the 23"):
        next(iter(Loader(painted, transform=lambda sample: None)))


def test_selections(painted):
    def order(selection):
        return flat(islice(ranks(painted, 1, 24, selection=selection)[0].forever(), 40))

    assert order("sequential") == list(range(COUNT)) * 40
    drawn = order("random")
    assert len(set(drawn[:COUNT])) < COUNT == len(set(drawn))
    for loader in ranks(painted, 5, 4, selection="pairs"):
        for batch in loader.epoch(0):
            assert [(index + 1) % COUNT for index in batch[::2]] == batch[1::2] != []


def test_classes_are_balanced(build):
    common, rare = (((9, 9), [rectangle(1, 1, 5, 5, category_id=k)]) for k in (1, 3))
    crowd = (9, 9), [rectangle(1, 1, 5, 5, category_id=2, iscrowd=1)]
    dataset = build(
        document(*[common] * 17, rare, crowd, ((9, 9), [])), {"store.partition_size": 6}
    )
    drawn = Counter(
        flat(islice(ranks(dataset, 1, 20, selection="class-balanced")[0].forever(), 40))
    )
    assert 350 < drawn[17] < 450 and sorted(drawn) == list(range(18))


def test_grouping_by_aspect_ratio(painted):
    [loader] = ranks(painted, 1, 4, group_by_aspect=True)
    batches = list(loader.epoch(0))
    assert sorted(flat(batches)) == list(range(COUNT))
    kinds = [{painted[index].width > painted[index].height for index in batch} for batch in batches]
    assert all(len(kind) == 1 for kind in kinds[:-2])
    assert sum(one != other for one, other in pairwise(kinds)) > 1


def loader_threads():
    return [thread for thread in threading.enumerate() if "loader" in thread.name]


def test_the_queue_is_bounded(painted):
    made = threading.Semaphore(0)
    batches = iter(Loader(painted, 2, collate=lambda _: made.release(), threads=2, prefetch=3))
    next(batches)
    assert all(made.acquire(timeout=10) for _ in range(4))
    assert not made.acquire(timeout=0.2)


def test_leaving_the_loop_stops_the_work_at_once(painted):
    begun, is_blocked, release = [], threading.Event(), threading.Event()

    def slow(sample):
        begun.append(sample)
        if len(begun) > 8:
            is_blocked.set()
            release.wait(10)
        return sample

    for _ in Loader(painted, transform=slow, threads=1):
        assert is_blocked.wait(10)
        break
    release.set()
    for thread in loader_threads():
        thread.join(10)
    assert len(begun) == 9 and not loader_threads()


@pytest.mark.parametrize("threads", [0, 2])
def test_an_error_is_raised_in_the_caller_in_its_turn(painted, threads):
    def fail(sample):
        return sample if sample.index != 9 else 1 / 0

    batches = iter(Loader(painted, 4, False, transform=fail, threads=threads))
    assert indices(next(batches) + next(batches)) == list(range(8))
    with pytest.raises(ZeroDivisionError, match=r"dataset\[9\]"):
        next(batches)


def test_a_missing_image_matters_only_where_it_is_used(painted, tmp_path):
    dataset = workflow.open(painted.location, images=tmp_path)
    with pytest.raises(InputError, match=r"1\.png"):
        list(Loader(dataset, shuffle=False))
    assert list(Loader(dataset, shuffle=False, transform=lambda sample: None)) == []
    [first, *_] = flat(Loader(dataset, shuffle=False, load=["semantic"]))
    assert "semantic" in vars(first) and not {"image", "spans"} & vars(first).keys()


def test_planes_can_be_loaded(painted):
    assert "planes" in vars(next(iter(Loader(painted, load="planes")))[0])


def test_timings(painted):
    def slow(sample):
        time.sleep(0.002)
        return sample

    loader = Loader(painted, transform=slow, collate=lambda _: time.sleep(0.01), threads=1)
    list(loader.epoch(0))
    timings = loader.timings
    assert (timings.batches, timings.samples) == (3, COUNT)
    assert timings.transform >= COUNT * 0.002 and timings.collate >= 0.03
    assert timings.read > 0 and timings.waited > 0


def test_a_pair_of_loaders(painted):
    train, validation = training.loaders(
        painted, painted.location, 5, transform="ssd300-coco", remainder="drop", seed=3
    )
    assert [len(batch) for batch in islice(train.forever(), 9)] == [5] * 9
    samples = flat(validation)
    assert indices(samples) == list(range(COUNT))
    assert all(geometry_of(sample).x.offset == 0 and sample.width == 300 for sample in samples)


def test_other_classes_are_refused_with_a_remedy_that_works(painted, build):
    source = document(((9, 9), [rectangle(1, 1, 5, 5)]), categories=(30,))
    with pytest.raises(InputError, match="Label 1 is 'class 7' in") as refusal:
        training.loaders(painted, build(source))
    key, value = str(refusal.value).rstrip(".").rpartition("--set ")[2].split("=")
    _, validation = training.loaders(painted, build(source, {key: value}))
    assert flat(validation)[0].labels.tolist() == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "at most 1"),
        ({"selection": "balanced"}, "class-balanced"),
        ({"selection": "random", "shuffle": False}, "Leave shuffle on"),
        ({"selection": "pairs", "batch_size": 3}, "even"),
        ({"replicate": True}, "same batches"),
        ({"shuffle": False, "remainder": "drop"}, "each image once"),
        ({"batch_size": 24, "remainder": "drop"}, "do not make one step"),
        (
            {"transform": training.Compose([training.Resize(9, 9, "fit-small-size")])},
            "batch_size=1",
        ),
        ({"collate": training.SsdCollation}, "SsdCollation()"),
        ({"transform": "ssd300"}, "ssd300-voc"),
        ({"load": ["mask"]}, "masks"),
        ({"val_transform": training.Mirror()}, "shuffle=False"),
        ({"max_bad_images": -1}, "max_bad_images"),
        ({"max_bad_images": 1, "selection": "pairs"}, "split its pair"),
    ],
)
def test_bad_settings(painted, options, message):
    with pytest.raises(workflow.WorkflowError, match=message):
        Loader(painted, **options)


@pytest.mark.parametrize("threads", [0, 1])
@pytest.mark.parametrize("stage", ["transform", "collate"])
def test_a_stray_stop_iteration_does_not_end_the_epoch_quietly(painted, threads, stage):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(painted, threads=threads, **{stage: lambda _: next(iter([]))}).epoch(0))


def test_a_state_from_after_validation_owes_a_whole_pass(painted):
    [loader], [restored] = (ranks(painted, 1, 10, False) for _ in range(2))
    whole = list(loader)
    restored.load_state_dict(loader.state_dict())
    assert list(restored) == whole


def test_a_loader_takes_a_loaded_recipe(painted):
    [sample] = next(iter(Loader(painted, 1, transform=training.load_recipe("ssd300-voc"))))
    assert sample.width == 300


def test_further_samples_that_a_transform_reads_are_seeded_too(painted):
    def widths(threads):
        transform = training.Compose([lambda _: painted[0], training.Expand(1)])
        [loader] = ranks(painted, 1, transform=transform, collate=None, threads=threads)
        return [sample.width for sample in flat(loader.epoch(0))]

    assert widths(0) == widths(2) and len(set(widths(0))) > 1
