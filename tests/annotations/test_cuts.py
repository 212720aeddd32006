"""What is read from a large file does not depend on where it was cut."""

import json
import os

import numpy as np
import pytest
from cutting import cut_finely, load, stored_bytes
from documents import document, random_document, rectangle
from oracles import assert_same_values
from PIL import Image

import workflow
from workflow import InputError
from workflow.formats.long_lists import scan_block

SEEDS = range(int(os.environ.get("MASK_WORKFLOW_FUZZ_SEEDS", 40)))
LOOKALIKES = [
    '},{"id":1,"image_id":1},{', '"annotations":[{', "]}", "[[[{", '\\"', "\\", "\\" * 70, '"' * 9,
    "名\U0001f600", "\n", ",]",
]  # fmt: skip


def awkward_text(random, source):
    """`source` as JSON, with strings and nested values that look like its own structure."""

    def junk():
        text = "".join(random.choice(LOOKALIKES, random.integers(6)))
        return [text, [{"id": text}, {}], {"annotations": [{}, {text: []}]}][random.integers(3)]

    for entry in source["images"] + source["annotations"]:
        entry.update({f"extra{k}": junk() for k in range(random.integers(3))})
    for entry in source["annotations"]:
        entry["id"] = [entry["id"], str(junk()), None][random.integers(3)]
        if random.random() < 0.1:
            entry[random.choice(["image_id", "category_id", "iscrowd", "bbox"])] = "nothing"
        entry["area"] = [float("nan"), 3, 2.5][random.integers(3)]
    source |= {"info": {"annotations": [junk() for _ in range(30)]}, "notes": str(junk()) * 20}
    shuffled = {key: source[key] for key in random.permutation(list(source)).tolist()}
    return dump(random, shuffled)


def dump(random, value):
    indent = [None, None, 1, "\t"][random.integers(4)]
    separators = [(",", ":"), (" , ", " : "), (",\r\n", ": ")][random.integers(3)]
    text = json.dumps(
        value, indent=indent, separators=separators, ensure_ascii=random.random() < 0.5
    )
    return ["", "", "\ufeff", " \n"][random.integers(4)].encode() + text.encode()


def random_cutting(monkeypatch, random):
    block = int(random.choice([7, 16, 33, 64, 250]))
    cut_finely(monkeypatch, block, block * int(random.choice([2, 9, 30])))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_cuts_give_what_python_reads(seed, tmp_path, monkeypatch):
    random, path = np.random.default_rng(seed), tmp_path / "a.json"
    source = random_document(seed, images=7, sides=(3, 9), most=5)
    source["categories"].append({"id": 1, "name": source["categories"][0]["name"]})
    path.write_bytes(awkward_text(random, source))
    config = {"objects.invalid": "skip", "images.order": ["file", "id"][seed % 2]}
    whole, _ = load(path, config)
    random_cutting(monkeypatch, random)
    cut, ranges = load(path, config)
    assert cut == whole
    assert ranges > 0
    valid = [
        (entry["image_id"], position, entry["id"], json.loads(json.dumps(entry["segmentation"])))
        for position, entry in enumerate(source["annotations"])
        if "nothing" not in [entry[key] for key in ("image_id", "category_id", "iscrowd", "bbox")]
    ]
    image_ids = [cut["images"][0][row] for row in cut["image"]]
    found = zip(image_ids, cut["positions"], cut["ids"], cut["pieces"], strict=True)
    assert list(found) == sorted(valid)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_file_gives_the_same_result_or_message(seed, tmp_path, monkeypatch):
    def outcome():
        try:
            return load(path, {})[0]
        except InputError as error:
            return str(error).partition(", near ")[0]

    random, path = np.random.default_rng(seed), tmp_path / "a.json"
    text = json.dumps(
        random_document(seed, images=7, sides=(3, 9)), indent=seed % 2 or None
    ).encode()
    marks = [at for at, byte in enumerate(text) if byte in b'{}[]",:']
    for _ in range(8):
        at, extra = random.choice(marks), random.choice(list('{}[]",\\')).encode()
        variants = (
            text[:at],
            text[:at] + text[at + 1 :],
            text[:at] + extra + text[at:],
            text + extra,
        )
        path.write_bytes(variants[random.integers(4)])
        whole = outcome()
        with monkeypatch.context() as patch:
            random_cutting(patch, random)
            assert outcome() == whole


@pytest.mark.parametrize("seed", range(5))
def test_a_scan_agrees_with_a_plain_loop(seed):
    random = np.random.default_rng(seed)
    for size in range(60):
        text = random.choice(list(b'{}[]"\\xyzXZ_^|~\xdb\xfd, 1'), size).astype(np.uint8)
        for is_escaped in False, True:
            for in_string, block in enumerate(scan_block(text, is_escaped)):
                skips, depths = is_escaped, [0]
                for byte in text.tobytes():
                    if not skips and not in_string and byte in b"{}[]":
                        depths.append(depths[-1] + (1 if byte in b"{[" else -1))
                    in_string ^= not skips and byte == ord('"')
                    skips = not skips and byte == ord("\\")
                due = depths[-1], min(depths), depths[1:].count(min(depths))
                assert (block.change, block.lowest, block.closes) == due


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 99}, r"annotation 71 \(annotations\[70\]\): its category_id 99"),
        ({"image_id": 99}, r"annotation 71 \(annotations\[70\]\): its image_id 99"),
        ({"segmentation": [[1] * 7]}, r"annotation 71 \(annotations\[70\]\): .* odd number"),
        ({"image_id": [1]}, r"got `array` - at `annotations\[70\].image_id`"),
    ],
)
def test_messages_give_the_place_in_the_whole_file(build, monkeypatch, change, message):
    source = document(*[((9, 9), [rectangle(1, 1, 5, 5)] * 10)] * 9)
    source["annotations"][70] |= change
    source["annotations"][85] |= change
    cut_finely(monkeypatch)
    with pytest.raises(InputError, match=message):
        build(source, {"store.partition_size": 1})


def test_the_later_of_two_lists_counts(tmp_path, monkeypatch):
    source, path = document(*[((9, 9), [rectangle(1, 1, 5, 5)] * 9)] * 2), tmp_path / "a.json"
    later = json.dumps(source["annotations"][:2])
    path.write_text(f'{json.dumps(source)[:-1]}, "annot\\u0061tions": {later}}}')
    cut_finely(monkeypatch)
    assert load(path)[0]["ids"] == [1, 2]


@pytest.mark.parametrize("has_categories", [True, False])
def test_results_and_merged_files(save, tmp_path, monkeypatch, has_categories):
    source = random_document(3, images=9, sides=(9,))
    results = [entry | {"score": 0.5} for entry in source["annotations"]]
    other = source | {"images": source["images"][::-1], "annotations": results[::2]}
    images = {"images": source["images"]} | (other if has_categories else {})
    for files in [save(source), save(other)], [save(results), save(images), save(results[:5])]:
        whole, _ = load(files)
        with monkeypatch.context() as patch:
            cut_finely(patch)
            cut, ranges = load(files)
        assert (cut, ranges > 2) == (whole, True)


def test_panoptic(save, tmp_path, monkeypatch, build):
    entries = [
        {"file_name": f"{k}.png", "segments_info": [{"id": k, "category_id": 2}]}
        for k in range(1, 20)
    ]
    path = save(document(*[((4, 20), [entry]) for entry in entries]))
    path.with_suffix("").mkdir()
    for k in range(1, 20):
        pixels = np.zeros((4, 20, 3), np.uint8)
        pixels[:, :k, 0] = k
        Image.fromarray(pixels).save(path.with_suffix("") / f"{k}.png")
    whole = build(path)
    cut_finely(monkeypatch)
    assert load(path)[1] > 2
    assert_same_values((cut := build(path)).path, whole.path)
    Image.fromarray(pixels[:, ::-1]).save(path.with_suffix("") / "19.png")
    with pytest.raises(workflow.StoreError, match="other input files"):
        workflow.run(path, cut.path)


def test_the_stores_bytes_are_the_same_for_any_ranges(build, save, monkeypatch):
    source, stores = save(random_document(5, images=30)), []
    for task in 512, 3000, 10**6:
        cut_finely(monkeypatch, 512, task)
        config = {"store.partition_size": 7, "objects.unusual": "allow"}
        stores.append(stored_bytes(build(source, config).path))
    assert stores[0] == stores[1] == stores[2]
