import json
import warnings

import numpy as np
import pytest
import tensorstore
import xarray
import zarr
from documents import document, random_document, rectangle
from numpy.testing import assert_array_equal
from oracles import CASES
from zarr.core.buffer import default_buffer_prototype

import workflow


@pytest.fixture(params=[{}, {"masks.unlabelled": "ignore", "masks.labels": "id"}], ids=str)
def dataset(build, request):
    source = random_document(9, images=21, categories=(3, 400))
    source["images"][4] |= {"id": 99, "height": 1300, "width": 2100}
    source["annotations"] = [entry for entry in source["annotations"] if entry["image_id"] != 5]
    source["annotations"].append(rectangle(-5, 40, 2000, 1299, image_id=99, category_id=400))
    return build(source, {"store.partition_size": 8, **request.param})


def with_zarr(store, path):
    return zarr.open(store, mode="r")[path]


def with_tensorstore(store, path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(store / path)}}
    return tensorstore.open(spec).result()


def with_xarray(store, path):
    group, name = path.split("/")
    return xarray.open_zarr(store, group=group, consolidated=False, chunks=None)[name]


@pytest.mark.parametrize("read", [with_zarr, with_tensorstore, with_xarray])
def test_stock_readers(dataset, read):
    heights, widths = (
        np.asarray(read(dataset.path, f"images/{n}")[:]) for n in ("height", "width")
    )
    for name in ("semantic", "instance"):
        masks = read(dataset.path, f"masks/{name}")
        for index, sample in enumerate(dataset):
            stock = np.asarray(masks[index, : int(heights[index]), : int(widths[index])])
            assert stock.dtype == getattr(sample, name).dtype
            assert_array_equal(stock, getattr(sample, name))
    sample = next(sample for sample in list(dataset)[9:] if len(sample.rois))
    partition, row = divmod(sample.index, 8)
    for offsets, path, ours in [
        ("objects/offsets", "objects/boxes", sample.boxes),
        ("rois/mask_offsets", "rois/mask_targets", np.round(sample.rois.mask_targets * 255)),
    ]:
        start, stop = np.asarray(read(dataset.path, offsets)[partition, row : row + 2]).tolist()
        assert stop > start
        assert_array_equal(read(dataset.path, path)[partition, start:stop], ours)


def test_every_array_is_plain_zarr(dataset):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        members = zarr.open(dataset.path, mode="r").members(max_depth=None)
    arrays = {path: member for path, member in members if isinstance(member, zarr.Array)}
    assert len(arrays) > 25
    for path, array in arrays.items():
        assert len(array.metadata.dimension_names) == array.ndim
        assert_array_equal(
            array[:1], with_tensorstore(dataset.path, path)[: min(array.shape[0], 1)]
        )
    assert json.loads(arrays["images/id"][0].tobytes().rstrip(b"\0")) == dataset.image_ids[:8]
    assert arrays["masks/semantic"][0, -1, -1, 0] == arrays["masks/semantic"].fill_value


def test_bytes_do_not_depend_on_the_workers(save, tmp_path, client):
    path = save(random_document(10, images=300))
    stores = []
    for number, cluster in enumerate([{"workers": 1}, {"workers": 4}, {"client": client}]):
        store = tmp_path / str(number)
        workflow.run(path, store, config={"objects.unusual": "allow"}, **cluster)
        files = [file for file in store.rglob("*") if file.is_file()]
        stores.append({file.relative_to(store): file.read_bytes() for file in files})
    assert sum(file.parent.name == "semantic" for file in stores[0]) > 3
    assert stores[0] == stores[1] == stores[2]


def test_one_giant_image_costs_the_others_little(build):
    small = [((48, 64), [rectangle(1, 1, 30, 40)])] * 400
    giant = ((20_000, 20_000), [rectangle(10, 10, 19_000, 19_500)])
    mixed = build(document(*small, giant), {"store.partition_size": 100})
    alone = build(document(*small), {"store.partition_size": 100})
    assert len(list(mixed.path.glob("masks/semantic/c.0.*"))) == 1
    assert mixed.summary.size - alone.summary.size < 8e6  # The giant's two masks are 800 MB.
    assert zarr.open_array(mixed.path / "masks" / "semantic").chunks == (1, 625, 625, 1)
    assert mixed[0].semantic.sum() == 29 * 39
    assert np.count_nonzero(mixed[400].semantic) == 18_990 * 19_490


def test_the_metadata_is_what_zarr_python_would_write(build):
    store = build(CASES / "clean.json", {"masks.unlabelled": "ignore"}).path
    root = zarr.open_group(store, mode="r")
    for path, node in [("", root), *root.members(max_depth=None)]:
        theirs = node.metadata.to_buffer_dict(default_buffer_prototype())["zarr.json"].to_bytes()
        written = json.loads((store / path / "zarr.json").read_bytes())
        assert {"consolidated_metadata": None, "attributes": {}} | json.loads(theirs) == (
            {"consolidated_metadata": None} | written
        )
