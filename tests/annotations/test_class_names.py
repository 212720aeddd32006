"""`masks.rename`, and categories of one name."""

import pytest
from documents import document, rectangle

import workflow
from workflow.config import load_config
from workflow.tools.reference import compare_with_pycocotools


def named(*names):
    entries = [rectangle(3 * k, 0, 3 * k + 2, 2, category_id=k + 1) for k in range(len(names))]
    source = document(((4, 20), entries), categories=range(1, len(names) + 1))
    for category, name in zip(source["categories"], names, strict=True):
        category |= {"name": name, "supercategory": "animal", "own": name}
    return source


@pytest.mark.parametrize(
    ("rename", "classes", "labels", "ids"),
    [
        ({"cat": "pet", "dog": "pet"}, ["pet", "St. Bernard"], [1, 1, 2], [1, 3]),
        ({"cat": "St. Bernard"}, ["dog", "St. Bernard"], [2, 1, 2], [2, 3]),
        ({"St. Bernard": "dog"}, ["cat", "dog"], [1, 2, 2], [1, 2]),
        ({"cat": "dog", "dog": "cat"}, ["dog", "cat", "St. Bernard"], [1, 2, 3], [1, 2, 3]),
    ],
)
def test_classes_that_end_with_one_name_are_one(build, save, rename, classes, labels, ids):
    path = save(named("cat", "dog", "St. Bernard"))
    dataset = build(path, {"masks": {"rename": rename}})
    assert (dataset.classes[1:], dataset[0].labels.tolist()) == (classes, labels)
    assert dataset[0].semantic[0, :7:3, 0].tolist() == labels
    assert list(dataset.category_ids.values()) == ids
    assert compare_with_pycocotools(str(dataset.path), str(path), None).equal == [1]


def test_other_settings_see_the_new_names(build):
    source, rename = named("cat", "dog", "cow"), {"masks.rename": {"cat": "pet", "dog": "pet"}}
    train = build(source, rename | {"masks.labels": ["pet"]})
    assert train[0].labels.tolist() == [1, 1]
    assert train.categories[1] == {"supercategory": "animal"}
    assert build(named("dog"), rename | {"masks.labels": train.path})[0].class_names == ["pet"]
    with pytest.raises(workflow.InputError, match="Did you mean 'cat'"):
        build(source, {"masks.rename.catt": "pet"})


def test_every_way_to_write_it(tmp_path):
    (tmp_path / "a.toml").write_text('[masks.rename]\n"St. Bernard" = "dog"\n7 = "1, 2"')
    due = load_config({"masks.rename": {"St. Bernard": "dog", "7": "1, 2"}})
    assert load_config(tmp_path / "a.toml") == load_config(due.flat()) == due
    assert load_config(None, ['masks.rename."St. Bernard"="dog"', "masks.rename.7=1, 2"]) == due
    assert len({due, load_config(due)}) == 1
    with pytest.raises(workflow.ConfigError, match="new name as text"):
        load_config({"masks.rename.cat": 3})


def test_categories_of_one_name_are_reported(build, save):
    path = save(named("cat", "dog", "cat"))
    dataset = build(path)
    assert dataset.classes[1:] == ["cat", "dog", "cat"]
    assert "1 name that several classes have" in str(dataset.summary)
    assert "'cat' has the ids 1 and 3" in str(workflow.check(path))
    merged = build(path, {"masks.rename.cat": "cat"})
    assert (merged[0].labels.tolist(), merged.problems) == ([1, 2, 1], [])


def test_background_is_no_new_name(build):
    with pytest.raises(workflow.InputError, match=r"'dog' the name 'background'.*masks\.labels"):
        build(named("cat", "dog"), {"masks.rename.dog": "background"})
    settings = {"masks.rename.dog": "background", "masks.unlabelled": "ignore"}
    assert build(named("cat", "dog"), settings).classes == ["cat", "background"]
