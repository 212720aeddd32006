import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import fsspec
import numpy as np
import pytest
from documents import clean, document, random_document, rectangle
from numpy.testing import assert_array_equal

import workflow
from workflow import InputError


def test_indexing(build):
    dataset = build(clean())
    assert [sample.image_id for sample in dataset] == [1, 2, 3]
    assert dataset[-1].image_id == dataset[np.int32(2)].image_id == dataset.by_id("3").image_id == 3
    assert [sample.image_id for sample in dataset[::-2]] == [3, 1]
    assert dataset.classes == ["background", "crêpe", "plate"]
    assert (dataset[0].file_name, dataset[0].height, dataset[0].width) == ("café/a.jpg", 24, 36)
    with pytest.raises(IndexError, match="by_id"):
        dataset[3]
    with pytest.raises(KeyError, match="139"):
        dataset.by_id(139)


def test_changing_an_array_does_not_change_later_reads(build):
    dataset = build(clean())
    for name in ("boxes", "labels", "semantic", "masks"):
        getattr(dataset[0], name)[:] = 0
        assert getattr(dataset[0], name).any()


def test_pickles_and_threads(build):
    dataset = build(random_document(12), {"store.partition_size": 3})
    expected = [sample.semantic for sample in dataset]
    copy = pickle.loads(pickle.dumps(dataset))
    with ThreadPoolExecutor(4) as pool:
        for index, mask in enumerate(pool.map(lambda i: copy[i % 40].semantic, range(400))):
            assert_array_equal(mask, expected[index % 40])
    assert_array_equal(pickle.loads(pickle.dumps(dataset[7])).masks, dataset[7].masks)


def test_a_store_opens_through_fsspec(build):
    dataset = build(clean())
    fsspec.filesystem("memory").put(str(dataset.path), "/copy.zarr", recursive=True)
    assert_array_equal(workflow.open("memory://copy.zarr")[1].semantic, dataset[1].semantic)


def test_reading_does_not_import_dask(build):
    program = (
        "import sys, workflow; s = workflow.open(sys.argv[1])[0]; s.semantic, s.rois.mask_targets;"
        "assert 'numba' not in sys.modules; s.masks; print({'dask', 'cupy'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", program, build(clean()).path])
    assert output.strip() == b"set()"


def test_images(build, tmp_path):
    folder = tmp_path / "images"
    (folder / "sub").mkdir(parents=True)
    cv2.imwrite(str(folder / "sub" / "red.png"), np.full((4, 6, 3), [0, 0, 255], np.uint8))
    cv2.imwrite(str(folder / "grey.png"), np.full((4, 6), 9, np.uint8))
    cv2.imwrite(str(folder / "large.png"), np.zeros((8, 12), np.uint8))
    cv2.imwrite(str(tmp_path / "outside.png"), np.zeros((4, 6), np.uint8))
    names = ["sub\\red.png", str(folder / "grey.png"), "large.png", "absent.png", "../outside.png"]
    names.append(str(tmp_path / "outside.png"))
    source = document(*[((4, 6), [])] * len(names))
    for image, name in zip(source["images"], names, strict=True):
        image["file_name"] = name
    dataset = build(source, images=folder)
    assert_array_equal(dataset[0].image, np.full((4, 6, 3), [255, 0, 0]))
    assert_array_equal(dataset[1].image, np.full((4, 6, 3), 9))
    for index, message in enumerate(["is 8 x 12", "cannot be read", "not inside", "not inside"], 2):
        with pytest.raises(InputError, match=message):
            _ = dataset[index].image
    without = build(source)
    with pytest.raises(InputError, match="images="):
        _ = without[0].image
    assert workflow.open(without.path, images=folder)[0].image.shape == (4, 6, 3)


def test_objects_name_their_classes(build):
    scene = (9, 9), [rectangle(1, 1, 5, 5, category_id=category) for category in (30, 7)]
    sample = build(document(scene, categories=(30, 7)))[0]
    assert (sample.class_names, sample.category_ids) == (["class 30", "class 7"], [30, 7])
