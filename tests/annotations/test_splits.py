"""`--split` and `--format`, for the formats of files."""

import shutil

import pytest
from documents import document

import workflow
from workflow import ConfigError, InputError, StoreError

XML = (
    "<annotation><size><height>6</height><width>8</width></size><object><name>{}</name><bndbox>"
    "<xmin>1</xmin><ymin>1</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></object></annotation>"
)


@pytest.fixture
def voc(tmp_path):
    def make(lists):
        files = {f"Annotations/{name}.xml": XML.format(name) for name in ("ant", "bee", "fly")}
        for name, text in (files | {f"ImageSets/{k}.txt": v for k, v in lists.items()}).items():
            (path := tmp_path / "voc" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return tmp_path / "voc"

    return make


def test_a_split_of_folders_or_names(build, save, tmp_path):
    names = ["train/a.json", "valid/test_1.json", "__MACOSX/valid/a.json", "x/instances_test.JSON"]
    for height, name in enumerate(names, 4):
        (path := tmp_path / "set" / name).parent.mkdir(parents=True)
        save(document(((height, 5), []))).rename(path)
    root = tmp_path / "set"
    for given in (
        root,
        shutil.make_archive(root, "zip", root),
        shutil.make_archive(root, "tar", root),
    ):
        heights = [[s.height for s in build(given, split=k)] for k in ("train", "val", "TEST")]
        assert heights == [[4], [5], [7]]
    with pytest.raises(InputError, match=r"no split 'dev'\. Choose from: test, train, val"):
        build(root, split="dev")
    assert len(build(root / "train", split="train")) == 1
    for given in (root / "train", root / "train" / "a.json"):
        with pytest.raises(InputError, match="no split 'val'"):
            build(given, split="val")


def test_image_sets(build, voc, client):
    root = voc({"Main/train": "ant\n", "Main/val": "bee\nfly\n", "Segmentation/val": "fly\n"})
    with pytest.raises(InputError, match=r"several splits.*--split"):
        build(root)
    assert build(root, split="Main/val").image_ids == ["bee", "fly"]
    dataset = build(root, split="val")
    assert (dataset.image_ids, dataset.classes[1:]) == (["fly"], ["ant", "bee", "fly"])
    workflow.run(root, dataset.path, client=client, split="val")
    voc({"Segmentation/val": "bee\n"})
    for split in "train", "val":
        with pytest.raises(StoreError, match="other input files"):
            workflow.run(root, dataset.path, client=client, split=split)


def test_image_sets_of_the_same_images_are_one(build, voc):
    assert (
        len(build(voc({"Main/train": "ant\nbee\nfly", "Main/val": "fly\r\nbee\r\nant\r\n"}))) == 3
    )


def test_a_format_chooses_among_a_folders_files(build, voc, save):
    root = voc({})
    save(document(((4, 5), []))).rename(root / "other.json")
    assert [len(build(root, format=name)) for name in ("auto", "voc", "coco")] == [4, 3, 1]
    with pytest.raises(ConfigError, match=r"cannot be 'yollo'.*yolo"):
        build(root, format="yollo")
