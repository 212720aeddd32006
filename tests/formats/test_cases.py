"""Small data sets that are easily misread. Each folder's expected.json has the right result."""

import json

import numpy as np
import pytest
from oracles import CASES

import workflow

FOLDERS = sorted(path.parent for path in CASES.glob("folders/*/expected.json"))


def assert_as_expected(sample, classes, expected):
    names = [classes[label] for label in sample.labels]
    if objects := expected.get("objects"):
        assert names == [each["class"] for each in objects]
        np.testing.assert_allclose(sample.boxes, [each["box"] for each in objects], atol=1)
        for row, each in enumerate(objects):
            if "pixels" in each:
                assert sample.masks[row].sum() == pytest.approx(each["pixels"], rel=0.05)
    for x, y, name in expected.get("semantic", ()):
        assert classes[sample.semantic[y, x, 0]] == name
    if "grey" in expected:
        assert sample.image.mean() == pytest.approx(expected["grey"], abs=2)
    if expected.get("inside"):
        assert (sample.boxes >= 0).all()
        assert (sample.boxes[:, 2:] <= (sample.width, sample.height)).all()
    if "positives" in expected:
        assert [classes[label] for label in sample.rois.labels if label] == expected["positives"]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_case(cli, client, tmp_path, monkeypatch, folder):
    case = json.loads((folder / "expected.json").read_bytes())
    monkeypatch.chdir(folder)
    store, scheduler = tmp_path / "store", ["--scheduler", client.scheduler.address]
    result, checked = cli("run", *case["run"], "-o", store, *scheduler), cli("check", *case["run"])
    assert result.exit_code == checked.exit_code == int("stop" in case), result.output
    if "stop" in case:
        assert all(word in result.output for word in case["stop"]), result.output
        with pytest.raises(workflow.StoreError):
            workflow.open(store)
    else:
        dataset = workflow.open(store)
        for sample, expected in zip(dataset, case["images"], strict=True):
            assert_as_expected(sample, dataset.classes, expected)
