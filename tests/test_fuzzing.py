"""Seeded fuzzing, in processes whose kernels check their bounds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from documents import random_document

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fuzz(tmp_path_factory):
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}

    def run(script, *arguments):
        command = [sys.executable, Path(__file__).parent / "support" / script, *arguments]
        result = subprocess.run(command, env=os.environ | checked, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        return json.loads(result.stdout)

    return run


def test_mutated_files_give_a_right_store_or_our_error(fuzz, tmp_path):
    outcomes = fuzz("mutations.py", tmp_path, "200")
    assert outcomes["compared"] > 300
    assert outcomes["refused"] > 30


def test_mutated_labelme_cvat_and_label_studio_files_give_a_store_or_our_error(fuzz, tmp_path):
    outcomes = fuzz("tool_mutations.py", tmp_path, "140")
    assert outcomes["read"] > 50
    assert outcomes["refused"] > 20


def test_bad_contents_under_valid_checksums_never_crash_the_reader(fuzz, build):
    source = random_document(5, images=4, sides=(17, 30))
    store = build(source, {"targets.rois": "jitter", "targets.num_rois": 16}).path
    outcomes = fuzz("forgeries.py", store, os.environ.get("FORGERIES", "400"))
    assert outcomes["refused"] > 100
    assert outcomes["read"] > 50
