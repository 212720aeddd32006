"""Views, against stores that were built from just their images."""

import json
import pickle
import shutil
import zlib
from collections import Counter
from copy import deepcopy
from hashlib import blake2b

import cv2
import fsspec
import msgspec
import numpy as np
import pytest
from documents import document, random_document, rectangle
from numpy.testing import assert_array_equal
from scenes import make_store

import workflow
from workflow import ConfigError, InputError, StoreError, training
from workflow.store.saved_views import pack_rows, unpack_rows

NAMES = {1: "cat", 2: "dog", 3: "owl"}
COLUMNS = (
    "boxes", "labels", "areas", "is_crowd", "scores", "keypoints", "semantic", "instance", "masks",
    "image", "file_name", "attributes", "class_names",
)  # fmt: skip
ROI_COLUMNS = ("boxes", "labels", "matches", "box_targets", "mask_targets")


def source_of(seed, images, names, prefix):
    source = random_document(seed, images, (3, 17, 50, 110), tuple(names), most=4)
    source["categories"] = [{"id": id_, "name": name} for id_, name in names.items()]
    for image in source["images"]:
        image["file_name"] = prefix + image["file_name"]
    return source


def store_of(folder, client, source, config=None):
    arrays = [
        np.full((each["height"], each["width"], 3), zlib.crc32(each["file_name"].encode()) % 256)
        for each in source["images"]
    ]
    return make_store(folder, client, source, [each.astype(np.uint8) for each in arrays], config)


def merged(chosen, names):
    """A document of these (source, position) images, numbered anew. names: its classes."""
    images, annotations = [], []
    for number, (source, position) in enumerate(chosen, 1):
        image, own = source["images"][position], {c["id"]: c["name"] for c in source["categories"]}
        images.append(image | {"id": number})
        for entry in source["annotations"]:
            if entry["image_id"] == image["id"]:
                category = names.index(own[entry["category_id"]]) + 1
                ids = {"id": len(annotations) + 1, "image_id": number, "category_id": category}
                annotations.append(entry | ids)
    categories = [{"id": id_, "name": name} for id_, name in enumerate(names, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}


@pytest.fixture(scope="module")
def sources():
    second = source_of(2, 9, {1: "fox", 2: "owl", 7: "cat"}, "b")
    for entry in second["annotations"][::2]:
        entry |= {"keypoints": [1, 2, 2, 0, 0, 0], "score": 0.5, "note": entry["id"]}
    return source_of(1, 18, NAMES, "a"), second


@pytest.fixture(scope="module")
def stores(tmp_path_factory, client, sources):
    first, second = (tmp_path_factory.mktemp("store") for _ in sources)
    return (
        store_of(first, client, sources[0]),
        store_of(second, client, sources[1], {"store.partition_size": 4}),
    )


@pytest.fixture(scope="module", params=["most", "shuffled", "concat"])
def pair(request, tmp_path_factory, client, sources, stores):
    """A view, and a store that was built from its images."""
    (a, b), names = stores, list(NAMES.values())
    if request.param == "most":
        positions = [k for k in range(18) if k not in (0, 6, 7)]
        view, chosen = a[np.isin(range(18), positions)], [(sources[0], k) for k in positions]
    elif request.param == "shuffled":
        view, chosen = a[::-1][1:][[0, -1, 9, 3, 4]], [(sources[0], k) for k in (16, 0, 7, 13, 12)]
    else:
        view = workflow.concat([a[3:9:2], workflow.concat([b, a])[[8, 0, 5, 2, 3, 1, 4, 20]]])
        chosen = [(sources[0], k) for k in (3, 5, 7)]
        chosen += [*((sources[1], k) for k in (8, 0, 5, 2, 3, 1, 4)), (sources[0], 11)]
        names.append("fox")
    return view, store_of(tmp_path_factory.mktemp("built"), client, merged(chosen, names))


def assert_same_samples(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        for name in COLUMNS:
            assert_array_equal(getattr(one, name), getattr(other, name), name, strict=True)
        for name in ROI_COLUMNS:
            assert_array_equal(getattr(one.rois, name), getattr(other.rois, name), strict=True)


def assert_same_statistics(view, built):
    for name, values in vars(built.statistics).items():
        assert_array_equal(getattr(view.statistics, name), values, name)


def without_ids(coco):
    images = {image["id"]: image["file_name"] for image in coco["images"]}
    names = {category["id"]: category["name"] for category in coco["categories"]}
    assert len(images) == len(coco["images"]) and len(names) == len(coco["categories"])
    assert len({entry["id"] for entry in coco["annotations"]}) == len(coco["annotations"])
    return list(images.values()), [
        entry
        | {"image_id": images[entry["image_id"]], "category_id": names[entry["category_id"]]}
        | {"id": 0, "original_id": 0}
        for entry in coco["annotations"]
    ]


def files_in(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def test_samples_are_those_of_a_store_of_the_same_images(pair, tmp_path):
    view, built = pair
    view.save(tmp_path / "view.json")
    for each in (view, pickle.loads(pickle.dumps(view)), workflow.open(tmp_path / "view.json")):
        assert (each.classes, each.file_names) == (built.classes, built.file_names)
        assert_same_samples(each, built)
    assert_same_samples(map(training.Mirror(1), view), map(training.Mirror(1), built))
    assert all(s.dataset is view and s.index == k for k, s in enumerate(view))
    for path in ("masks/semantic", "masks/instance"):
        assert_array_equal(*(each.to_dask(path).compute(scheduler="sync") for each in pair))


def test_statistics_and_info_are_the_views_own(pair, tmp_path, cli):
    view, built = pair
    assert_same_statistics(view, built)
    assert_array_equal(view.class_weights(), built.class_weights())
    assert Counter(p.kind for p in view.problems) == Counter(p.kind for p in built.problems)
    assert view._repr_html_() == built._repr_html_()
    view.save(saved := tmp_path / "view.json")
    ours, theirs = (json.loads(cli("info", at, "--json").stdout) for at in (saved, built.location))
    for key in ("images", "objects", "rois", "mask_targets", "problems"):
        assert ours[key] == theirs[key]
    assert ours["statistics"].items() <= theirs["statistics"].items()
    ours, theirs = (cli("info", at).stdout for at in (saved, built.location))
    assert "a view of" in ours and ours.split("\n\n")[1] == theirs.split("\n\n")[1]


def test_repeats_count_each_time(stores):
    a = stores[0]
    parts = [a, a, a[2:5], a[[4]]]
    for name, values in vars(workflow.concat(parts).statistics).items():
        assert_array_equal(values, sum(getattr(each.statistics, name) for each in parts))
    assert workflow.concat(parts).by_id(5).file_name == "a5.png"


@pytest.mark.parametrize("selection", ["class-balanced", "repeat-factor", "pairs", "shuffled"])
def test_the_loader_gives_the_same_batches(pair, selection):
    options = {"repeat_threshold": 0.9} if selection == "repeat-factor" else {}
    options |= {"selection": selection, "group_by_aspect": selection != "pairs", "threads": 0}
    ours, theirs = (
        [[s.file_name for s in batch] for batch in workflow.Loader(each, 2, **options)]
        for each in pair
    )
    assert ours == theirs


def test_exports_are_the_same(pair, tmp_path, cli, client):
    view, built = pair
    assert without_ids(view.to_coco()) == without_ids(built.to_coco())
    view.save(saved := tmp_path / "view.json")
    workflow.export(view, tmp_path / "rle.json", "coco", client=client, progress=False)
    assert json.loads((tmp_path / "rle.json").read_text()) == view.to_coco()
    for name, store in (("ours", saved), ("theirs", built.location)):
        for output, options in {
            f"{name}.json": ["coco", "--polygons"],
            f"{name}/png": ["png"],
            f"{name}/yolo": ["yolo", "--val", store],
        }.items():
            result = cli("export", store, "-o", tmp_path / output, "--format", *options)
            assert result.exit_code == 0, result.output
    assert len(files_in(tmp_path / "ours")) == 5 * len(view) + 1
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs")
    ours, theirs = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("ours", "theirs"))
    assert without_ids(ours) == without_ids(theirs)


def test_results_have_the_ids_of_the_views_ground_truth(stores):
    a, b = stores
    view = workflow.concat([b[2:6], a[[1, 4, 4]]])
    samples = [training.Resize(64, 64)(sample) for sample in view]
    predictions = [{"labels": s.labels, "scores": s.areas, "boxes": s.boxes} for s in samples]
    results = view.to_coco_results(predictions, [sample.origin for sample in samples])
    truth = view.to_coco()["annotations"]
    assert len(truth) > 5
    for key in ("image_id", "category_id"):
        assert [each[key] for each in results] == [each[key] for each in truth]

    guess = [{"labels": [1], "scores": [1], "boxes": [[0, 0, 1, 1]]}]
    assert a.to_coco_results(guess, [view[6].origin])[0]["image_id"] == 5
    assert view.to_coco_results(guess, [a[1]])[0]["image_id"] == 5  # its position, from 1
    for sample, message in ((a[4], "repeated in"), (a[0], "not from"), (b[0], "not from")):
        with pytest.raises(InputError, match=message):
            view.to_coco_results(guess, [sample])


def test_indexing_follows_numpy(stores):
    a, ids = stores[0], np.arange(1, 19)
    indices = [slice(5, 2), slice(None, None, -4), slice(3, 99, 5), [], [-1, 0, 0], ids % 3 == 0]
    for index in [*indices, range(4), np.array([7], np.uint8)]:
        assert a[index].image_ids == [s.image_id for s in a[index]] == ids[index].tolist()
        assert a[index][::-1].image_ids == ids[index][::-1].tolist()
    assert a[np.int16(-2)].image_id == a[np.array(16)].image_id == 17
    assert a[4:].by_id(7).index == 2
    with pytest.raises(KeyError):
        a[4:].by_id(1)
    for index in (18, -19, [0, 18], [-19], [True, False]):
        with pytest.raises(IndexError):
            a[index]
    for index in ("cat", 1.0, [0.5], [[1]], None, {1}):
        with pytest.raises(TypeError, match="Index a data set"):
            a[index]


def test_an_empty_view_is_refused_where_images_are_needed(stores, tmp_path):
    empty = stores[0][:0]
    empty.save(tmp_path / "empty.json")
    empty = workflow.open(tmp_path / "empty.json")
    assert empty.to_coco()["annotations"] == empty.problems == list(empty) == []
    assert not empty.statistics.objects.any() and empty.to_dask().shape[0] == 0
    assert list(map(len, empty.split(0.5))) == [0, 0]
    for use in (
        lambda: workflow.Loader(empty),
        lambda: workflow.export(stores[0], tmp_path / "yolo", "yolo", val=empty),
        lambda: workflow.preview(empty, tmp_path / "sheet.png"),
    ):
        with pytest.raises(workflow.WorkflowError, match="has no images"):
            use()


def test_select(stores):
    a, both = stores[0], workflow.concat(stores)
    with_owls = [s.file_name for s in both if {"owl", "fox"} & set(s.class_names)]
    assert both.select(classes=["owl", 4]).file_names == with_owls
    assert a.select(ids=np.array([9, 2])).image_ids == a.select(ids=["9", 2]).image_ids == [9, 2]
    assert both.select(ids=2).file_names == ["a2.png", "b2.png"]
    expected = [id_ for id_ in range(18, 0, -1) if "dog" in a.by_id(id_).class_names]
    assert a.select("dog", range(18, 0, -1)).image_ids == expected
    assert len(a.select(classes=[])) == len(a.select(ids=[])) == 0
    for options in ({"classes": ["dgo"]}, {"ids": [99]}):
        with pytest.raises(ConfigError):
            a.select(**options)
    with pytest.raises(KeyError, match="Several"):
        both.by_id(2)


@pytest.fixture(scope="module")
def many(tmp_path_factory, client):
    """200 images, of which many have several classes; class 4 is in 10 and class 5 in 5."""
    random, scenes = np.random.default_rng(0), []
    for k in range(200):
        has = [random.random() < 0.7, random.random() < 0.3, k % 5 == 0, k % 20 == 1, k % 40 == 2]
        labels = (np.flatnonzero(has) + 1).tolist()
        scenes.append(((4, 4), [rectangle(0, 0, 2, 2, category_id=label) for label in labels]))
    store = tmp_path_factory.mktemp("many") / "store.zarr"
    source = document(*scenes, categories=(1, 2, 3, 4, 5))
    workflow.run(source, store, config={"objects.unusual": "allow"}, client=client, progress=False)
    return workflow.open(store)


def test_a_split_depends_on_the_seed_and_the_images_alone(many):
    train, val = many.split(0.873, seed=3)
    assert len(train) == 175 and sorted(train.image_ids + val.image_ids) == many.image_ids
    assert val.image_ids == sorted(val.image_ids) == many[::-1].split(0.873, 3)[1].image_ids[::-1]
    assert val.image_ids != many.split(0.873, seed=4)[1].image_ids
    assert len(set(many[:190].split(0.873, 3)[1].image_ids) - set(val.image_ids)) <= 3
    parts = many.split([0.873, 0.1, 0.027], seed=3)
    assert list(map(len, parts)) == [175, 20, 5] and parts[0].image_ids == train.image_ids
    assert sorted(parts[1].image_ids + parts[2].image_ids) == val.image_ids


def test_a_split_is_ordered_by_this_hash(many):
    """Users compare models on it, so no release may change it."""
    names = sorted(
        many.file_names, key=lambda n: blake2b(f"7 {n}".encode(), digest_size=8).digest()
    )
    assert set(many.split(0.25, seed=7)[0].file_names) == set(names[:50])


@pytest.mark.parametrize("seed", range(4))
def test_stratifying_shares_out_every_class(many, seed):
    parts = many.split([0.6, 0.2, 0.2], seed, stratify=True)
    assert list(map(len, parts)) == [120, 40, 40]
    for part, share in zip(parts, (0.6, 0.2, 0.2), strict=True):
        counts = np.bincount([label for s in part for label in s.labels], minlength=6)
        assert abs(counts - share * many.statistics.objects).max() <= 1
        assert_array_equal(counts[4:], [10 * share, 5 * share])


@pytest.mark.parametrize("stratify", [False, True])
def test_groups_and_repeats_stay_on_one_side(many, stratify):
    train, val = many.split(0.8, stratify=stratify, groups=lambda s: f"video {s.image_id // 7}")
    assert abs(len(train) - 160) <= 3 and len(train) + len(val) == 200
    assert not {id_ // 7 for id_ in train.image_ids} & {id_ // 7 for id_ in val.image_ids}
    assert len(many.split(0.99, stratify=stratify, groups=np.arange(200) // 100)[1]) == 100
    repeated = workflow.concat([many, workflow.open(many.location)[:90]])
    train, val = repeated.split(0.5, stratify=stratify)
    assert abs(len(train) - 145) <= 1 and not set(train.image_ids) & set(val.image_ids)


@pytest.mark.parametrize(
    "options",
    [
        *({"share": share} for share in (0, 1, 90, float("nan"), [0.5, 0.4], [], "0.5", None)),
        *({"groups": groups} for groups in ([1], "video", [None] * 4, [object()] * 4, range(4))),
        {"seed": -1},
        {"seed": 0.5},
        {"stratify": [0, 1, 0, 1]},
    ],
)
def test_a_bad_split_is_refused(many, options):
    with pytest.raises(ConfigError, match="split: "):
        many[[0, 1, 2, 2]].split(**{"share": 0.5} | options)


def test_a_concat_of_many_classes_has_wider_masks(tmp_path, client):
    """Where 0 is a class, unlabelled pixels and background RoIs have the concat's values too."""
    config = {"masks.unlabelled": "ignore", "targets.rois": "anchors", "targets.num_rois": 8}
    config |= {"targets.append_boxes": True, "targets.positive_fraction": 1}
    names, sources = [f"class {k}" for k in range(1, 301)], []
    for ids in (range(1, 201), range(101, 301)):
        entries = [rectangle(1, 1, 9, 9, category_id=ids[-1]), rectangle(9, 0, 12, 5)]
        sources.append(document(((20, 20), entries), categories=ids))
    sources[1]["images"][0]["file_name"] = "other.png"
    view = workflow.concat(store_of(tmp_path / str(k), client, sources[k], config) for k in (0, 1))
    built = store_of(tmp_path / "built", client, merged([(s, 0) for s in sources], names), config)
    assert view.ignore_index == 65535 and view.classes == names
    for ours, theirs in zip(view, built, strict=True):
        assert_array_equal(ours.semantic, theirs.semantic, strict=True)
        assert set(ours.rois.labels) == set(theirs.rois.labels) == {*ours.labels, 300}
    assert_array_equal(*(each.to_dask(crop=24).compute(scheduler="sync") for each in (view, built)))
    assert_same_statistics(view[::-1], built)


def test_a_concat_maps_lvis_lists_and_refuses_what_it_cannot_match(build):
    def store(*categories, config=None):
        source = document(((9, 9), [rectangle(1, 1, 5, 5)]))
        source["images"][0]["neg_category_ids"] = [2]
        source["categories"] = [{"id": k} | each for k, each in enumerate(categories, 1)]
        return build(source, config)

    cat, dog = {"name": "cat", "keypoints": ["left", "right"]}, {"name": "dog"}
    first, swapped = store(cat, dog), store(dog, {"name": "cat"})
    both = workflow.concat([swapped, first])
    assert [image["neg_category_ids"] for image in both.to_coco()["images"]] == [[2], [1]]
    assert both.categories[2]["keypoints"] == ["left", "right"]
    with pytest.raises(InputError, match=r"masks.labels=VIEW.json"):
        training.loaders(both, first)
    twice = store(dog, dog)
    assert workflow.concat([twice, workflow.open(twice.path)]).classes == twice.classes
    for other, message in [
        (twice, "several classes"),
        (store(cat | {"keypoints": ["right", "left"]}), "other keypoints"),
        (store(cat, config={"masks.unlabelled": "ignore"}), "masks.unlabelled"),
        (store(cat, config={"masks.instance": False}), "only one has instance masks"),
        (first.location, "a list of data sets"),
    ]:
        with pytest.raises(InputError, match=message):
            workflow.concat([first, other])


def test_a_saved_view_moves_with_its_store_and_notices_a_rebuild(tmp_path, client, sources, cli):
    val = store_of(tmp_path / "first", client, sources[1]).split(0.5)[1]
    val.save(tmp_path / "first/splits/val.json")
    shutil.copy(tmp_path / "first/splits/val.json", tmp_path / "alone.json")
    assert workflow.open(tmp_path / "alone.json").image_ids == val.image_ids
    expected = [(s.image_id, s.image.tolist()) for s in val]
    shutil.copytree(tmp_path / "first", copy := tmp_path / "copy")
    (tmp_path / "first").rename(moved := tmp_path / "moved")
    opened = workflow.open(saved := moved / "splits/val.json")
    assert [(s.image_id, s.image.tolist()) for s in opened] == expected
    assert opened.location == str(saved) and opened[1:].location.startswith("a view of ")
    with pytest.raises(StoreError, match=r"alone.json is a view of .*no mask-workflow store"):
        workflow.open(tmp_path / "alone.json")

    result = cli("verify", saved, "--against", moved / "annotations.json")
    assert f"The masks of {len(val)} images equal" in result.output
    next((moved / "store.zarr/masks/semantic").glob("c.*")).unlink()
    assert [each.store for each in workflow.verify(saved)] == [str(moved / "store.zarr")]

    changed = deepcopy(sources[1])
    changed["images"].reverse()
    config = {"objects.unusual": "allow", "store.partition_size": 5}
    workflow.run(changed, copy / "store.zarr", config=config, client=client, overwrite=True)
    result = cli("info", copy / "splits/val.json")
    assert result.exit_code == 1 and "was rebuilt from other input" in result.output


def test_a_saved_view_opens_at_a_url(stores, tmp_path):
    shutil.copytree(stores[0].location, tmp_path / "store.zarr")
    workflow.open(tmp_path / "store.zarr")[[9, 1, 2]].save(tmp_path / "view.json")
    fsspec.filesystem("memory").put(str(tmp_path), "/views", recursive=True)
    shutil.rmtree(tmp_path / "store.zarr")
    view = workflow.open("memory://views/view.json")
    assert view.is_remote and view.to_coco() == stores[0][[9, 1, 2]].to_coco()
    assert_same_statistics(view, stores[0][[9, 1, 2]])
    fsspec.filesystem("memory").rm("/views", recursive=True)


def test_a_saved_concat_gives_its_labels_and_takes_image_folders(stores, sources, tmp_path, build):
    workflow.concat(stores).save(saved := tmp_path / "both.json")
    validation = build(sources[1], {"masks.labels": str(saved)})
    assert validation.classes == ["background", "cat", "dog", "owl", "fox"]
    assert len(training.loaders(saved, validation)[0].dataset) == 27
    assert workflow.open(saved, images=["/a", "/b"]).image_folders == ["/a", "/b"]
    with pytest.raises(InputError, match="2 folders"):
        workflow.open(saved, images="/a")


def test_saving_replaces_only_views_and_damage_is_refused(stores, tmp_path):
    a, path = stores[0], tmp_path / "val.json"
    path.write_text("{}")
    with pytest.raises(workflow.WorkflowError, match="this file exists"):
        a.save(path)
    with pytest.raises(StoreError, match="no mask-workflow store"):
        workflow.open(path)
    with pytest.raises(ConfigError, match=r"\.json"):
        a.save(tmp_path / "val.zarr")
    a.save(path, overwrite=True)
    a[3:].save(path)
    assert len(workflow.open(path)) == 15
    good = json.loads(text := path.read_text())
    beyond = msgspec.to_builtins(pack_rows(np.arange(4, 19)))
    changes = [{"images": 14}, {"images": 16}, {"rows": "AAAA"}, {"rows": beyond}, {"stores": []}]
    for content in (text[:-9], *(json.dumps(good | change) for change in changes)):
        path.write_text(content)
        with pytest.raises(StoreError, match="saved view is damaged"):
            workflow.open(path)


def test_a_split_of_a_million_images_is_small():
    rows = np.flatnonzero(np.random.default_rng(0).random(10**6) < 0.9)
    packed = pack_rows(rows)
    assert len(packed) < 110_000
    assert_array_equal(unpack_rows(packed, len(rows)), rows)


def test_a_state_resumes_only_on_its_own_view(stores, tmp_path):
    a = stores[0]
    state = workflow.Loader(a[:9]).state_dict()
    a[:9].save(tmp_path / "view.json")
    workflow.Loader(workflow.open(tmp_path / "view.json")).load_state_dict(state)
    for other in (a[9:], a[8::-1], stores[1]):
        with pytest.raises(ConfigError, match="view = "):
            workflow.Loader(other).load_state_dict(state)
    released = {"epoch": 1, "position": 2, "images": 9, "seed": 0, "selection": "shuffled"}
    workflow.Loader(stores[1]).load_state_dict(released := released | {"grouped_batch_size": 0})
    with pytest.raises(ConfigError, match="view = "):
        workflow.Loader(a[:9]).load_state_dict(released)


def test_preview_draws_a_views_images_and_their_problems(stores, tmp_path):
    view = workflow.concat([stores[1][:5], stores[0][2:]])
    sheet = workflow.preview(view, tmp_path / "sheet.png", problems="crowd", count=99, size=160)
    assert sorted(sheet.image_ids) == sorted(s.image_id for s in view if s.is_crowd.any())
    assert cv2.imread(sheet.output) is not None
    with pytest.raises(ConfigError, match="open already"):
        workflow.preview(view, tmp_path / "sheet.png", images=tmp_path)


def test_mosaics_and_pastes_draw_from_the_view_in_its_numbering(pair):
    steps = training.Compose([training.Mosaic(48, 48), training.CopyPaste(1), training.Mirror(1)])
    loaders = (workflow.Loader(each, 4, transform=steps, threads=0) for each in pair)
    ours, theirs = ([sample for batch in loader for sample in batch] for loader in loaders)
    assert_same_samples(ours, theirs)
    assert all(each.dataset is pair[0] for sample in ours for each in sample.sources)
