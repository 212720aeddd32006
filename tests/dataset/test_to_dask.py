import math

import numpy as np
import pytest
import zarr
from documents import document, random_document, rectangle
from numpy.testing import assert_array_equal

from workflow import StoreError
from workflow.dataset import mask_arrays


@pytest.fixture
def dataset(build):
    source = random_document(5, images=12, sides=(3, 50, 90), categories=(3, 400))
    source["images"].append({"id": 99, "file_name": "big.png", "height": 700, "width": 2100})
    source["annotations"].append(rectangle(-5, 40, 2000, 699, image_id=99, category_id=400))
    config = {"store.partition_size": 5, "masks.labels": "id", "masks.unlabelled": "ignore"}
    return build(source, config)


def test_it_equals_zarrs_array_on_a_cluster(dataset, client):
    for path in ("masks/semantic", "masks/instance"):
        stock = zarr.open_array(dataset.path / path)
        lazy = dataset.to_dask(path, crop=(100, 700))
        assert lazy.dtype == stock.dtype
        assert_array_equal(lazy.compute(scheduler=client), stock[:, :100, :700])


def test_slices_across_small_chunks(dataset, monkeypatch):
    monkeypatch.setattr(mask_arrays, "CHUNK_BYTES", 1 << 20)
    lazy = dataset.to_dask("masks/semantic")
    stock = zarr.open_array(dataset.path / "masks/semantic")[:]
    assert lazy.shape == stock.shape and lazy.numblocks[1] > 1
    keys = np.s_[12, -1, ::-5, 3:3], np.s_[::7, 39, 5:90:3, ::-1], np.s_[::-11, 1999:, 7, 2:60]
    for key in zip(*keys, strict=True):
        assert_array_equal(lazy[key].compute(), stock[key])
    assert_array_equal(lazy[[12, 0], ..., 0].compute(), stock[[12, 0], ..., 0])


def test_a_crop_past_the_largest_image_is_padded(build):
    lazy = build(document(((4, 6), [rectangle(0, 0, 6, 4)]))).to_dask(crop=9)
    assert_array_equal(lazy[0, ..., 0], np.pad(np.ones((4, 6)), ((0, 5), (0, 3))))


def test_one_giant_image_keeps_the_chunks_bounded(build):
    small = [((48, 64), [rectangle(1, 1, 30, 40)])] * 50
    dataset = build(document(*small, ((20_000, 20_000), [rectangle(10, 10, 19_000, 19_500)])))
    for crop in (None, 64):
        assert math.prod(dataset.to_dask(crop=crop).chunksize) <= 32 << 20
    assert dataset.to_dask(crop=64).sum().compute() == 50 * 29 * 39 + 54 * 54
    assert dataset.to_dask()[50, 19_499:19_501, 18_999, 0].compute().tolist() == [1, 0]


def test_it_is_lazy_and_a_lost_shard_is_an_error(dataset):
    (dataset.path / "masks" / "semantic" / "c.1.0.0.0").unlink()
    lazy = dataset.to_dask(crop=50)
    assert lazy.shape == (13, 50, 50, 1)
    with pytest.raises(StoreError, match="missing"):
        lazy.compute()


def test_mistakes(dataset):
    with pytest.raises(StoreError, match="Choose from: masks/semantic, masks/instance"):
        dataset.to_dask("semantic")
    for crop in (0, (1, 2, 3), 2.5, "big"):
        with pytest.raises(ValueError, match="crop must be"):
            dataset.to_dask(crop=crop)
