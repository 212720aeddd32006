import pytest
from documents import document, rectangle

from workflow import ConfigError, InputError

LABEL_MAP = """
item { name: "none_of_the_above" label: 0 display_name: "background" }
item {
  name: "17"  # a category's id, as in SSD's map for COCO
  label: 2
  display_name: "cat"
}
item { label: 1, name: 'z\\303\\250bre' }
item { name: "absent" label: 300 }
"""


def animals(*names, ids=(5, 9, 17)):
    entries = [rectangle(0, 0, 2, 2, category_id=number) for number in ids[: len(names)]]
    categories = [{"id": number, "name": name} for number, name in zip(ids, names, strict=False)]
    return document(((4, 6), entries)) | {"categories": categories}


@pytest.fixture
def label_map(tmp_path):
    (tmp_path / "map.prototxt").write_text(LABEL_MAP)
    return {"masks.labels": tmp_path / "map.prototxt"}


def test_a_caffe_label_map(build, label_map):
    dataset = build(animals("cat", "zèbre"), label_map)
    assert dataset[0].labels.tolist() == [2, 1]
    assert (dataset.num_classes, dataset.classes[300], dataset.ignore_index) == (
        301,
        "absent",
        65535,
    )
    from_zero = build(animals("cat", "zèbre"), label_map | {"masks.unlabelled": "ignore"})
    assert from_zero[0].labels.tolist() == [1, 0]


def test_an_id_does_not_stand_for_a_class_of_another_name(build, label_map):
    source = animals("cat", "zèbre", "truck")
    with pytest.raises(InputError, match=r"its class 'truck' is not in .*map\.prototxt"):
        build(source, label_map)
    assert build(source, label_map | {"objects.invalid": "skip"})[0].labels.tolist() == [2, 1]


def test_ssds_own_maps_give_the_default_labels(build, real_data):
    for name, path in ("coco", "coco/instances_with_images.json"), ("voc", "formats/voc"):
        config = {"masks.labels": real_data / "formats" / "caffe_ssd" / f"labelmap_{name}.prototxt"}
        mapped, default = build(real_data / path, config), build(real_data / path)
        assert mapped.classes == default.classes
        assert [s.labels.tolist() for s in mapped] == [s.labels.tolist() for s in default]


def test_another_stores_labels_go_by_name(build):
    training = build(animals("ape", "cat", "dog"))
    config = {"masks.labels": training.path}
    validation = build(animals("dog", "ape"), config)
    assert validation[0].labels.tolist() == [3, 1]
    assert validation.classes == training.classes
    with pytest.raises(InputError, match="its class 'eel' is not in"):
        build(animals("eel"), config)
    with pytest.raises(ConfigError, match=r'masks\.unlabelled = "background"'):
        build(animals("dog"), config | {"masks.unlabelled": "ignore"})


def test_names_that_are_numbers(build):
    config = {"masks.labels": build(animals("0", "1", "2", ids=(1, 2, 3))).path}
    dataset = build(animals("1", "2", ids=(1, 2)), config)
    assert [dataset.classes[label] for label in dataset[0].labels] == ["1", "2"]


def test_a_store_with_two_classes_of_one_name(build):
    config = {"masks.labels": build(animals("fish", "fish")).path}
    assert build(animals("fish", ids=[9]), config)[0].labels.tolist() == [2]
    with pytest.raises(InputError, match="could be label 1 or 2"):
        build(animals("fish", ids=[3]), config)


def test_mistakes(build, tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'contiguous'"):
        build(animals("cat"), {"masks.labels": "contigous"})
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    with pytest.raises(InputError, match="neither a label map nor a store"):
        build(animals("cat"), {"masks.labels": tmp_path / "names.txt"})
