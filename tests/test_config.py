import json
import re
from pathlib import Path

import pytest

from workflow import Config, ConfigError
from workflow.config import Targets, load_config
from workflow.store.manifest import Job

ROOT = Path(__file__).parents[1]


def test_assignments_go_on_top_of_a_file(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text('[masks]\r\noverlap = "last"\r\ninstance = false\r\n', encoding="utf-8-sig")
    config = load_config(path, ["masks.overlap=ignore"])
    assert (config.masks.overlap, config.masks.instance) == ("ignore", False)
    assert load_config(config) == config


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("targets.mask_size=[14, 7]", (14, 7)),
        ("targets.mask_size=14,7", (14, 7)),
        ("targets.mask_size = 14", (14, 14)),
        ("targets.sample_ratio=adaptive", -1),
        ("targets.aligned=True", True),
        ("masks.instance=off", False),
        ('masks.overlap="last"', "last"),
        ('masks.labels=["a, b", "c"]', ("a, b", "c")),
        ("masks.labels=[traffic light, cat]", ("traffic light", "cat")),
    ],
)
def test_assignments(assignment, value):
    assert load_config(None, [assignment]).flat()[assignment.split("=")[0].strip()] == value


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("masks.overlapp=last", "Did you mean 'masks.overlap'"),
        ("mask_size=14", "Did you mean 'targets.mask_size'"),
        ("masks.crowd=drop", "Did you mean 'objects.crowd'"),
        ("masks.overlap=highest_label", "Did you mean 'highest-label'"),
        ("targets.mask_size=[0, 5]", ">= 1"),
        ("targets.aligned=maybe", "default is false"),
        ("objects.min_box_size=inf", "finite"),
        ("masks.overlap", "KEY=VALUE"),
    ],
)
def test_mistakes(assignment, message):
    with pytest.raises(ConfigError, match=message):
        load_config(None, [assignment])


def test_mistaken_files(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'dali'"):
        load_config("dalli")
    (tmp_path / "job.toml").write_text("[masks]\noverlap = last")
    with pytest.raises(ConfigError, match=r"job\.toml: .*line 2"):
        load_config(tmp_path / "job.toml")


@pytest.mark.parametrize(
    "targets",
    [
        {"rois": "anchors"},
        {"rois": "anchors", "iou_high": 0.5, "append_boxes": True},
        {"rois": "anchors", "anchors": "ssd300-voc"},
        {"proposals": "rpn.npz"},
        {"mask_size": 14, "sample_ratio": "adaptive"},
    ],
    ids=str,
)
def test_every_way_to_state_a_setting_means_the_same(targets, tmp_path):
    lines = [f"targets.{name} = {json.dumps(value)}" for name, value in targets.items()]
    (tmp_path / "settings.toml").write_text("\n".join(lines))
    expected = load_config({"targets": targets})
    assert load_config(Config(targets=Targets(**targets))) == expected
    assert load_config({"targets": Targets(**targets)}) == expected
    assert load_config(Config(targets=targets)) == expected
    assert load_config(tmp_path / "settings.toml") == load_config(None, lines) == expected
    assert load_config(expected) == load_config(expected.flat()) == expected
    is_rpn = targets.get("rois") == "anchors" and "anchors" not in targets
    assert (expected.targets.iou_low, expected.targets.num_rois) == (
        (0.3, 256) if is_rpn else (0.5, 512)
    )


def test_the_examples_and_the_manual_match_the_settings():
    examples = {path.stem: load_config(path) for path in (ROOT / "configs").glob("*.toml")}
    assert examples["default"] == Config()
    manual = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(\w+\.\w+)`", manual, re.MULTILINE)) == set(Config().flat())


def test_a_store_from_before_z_order_is_the_same_job():
    settings = load_config("dali").flat()
    older = {key: value for key, value in settings.items() if key != "masks.z_order"}
    assert not settings["masks.z_order"]
    assert Job(1, [], older, []).differences(Job(2, [], settings, []), "") == []
