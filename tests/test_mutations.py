import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from documents import document, rectangle


def test_mutated_files_give_a_right_store_or_our_error(tmp_path):
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, Path(__file__).with_name("mutations.py"), tmp_path, "200"]
    result = subprocess.run(command, env=os.environ | checked, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert outcomes["compared"] > 300
    assert outcomes["refused"] > 30


def test_a_giant_image_does_not_swell_the_rest(build):
    ordinary = [((480, 640), [rectangle(5, 5, 300, 200)])] * 300
    giant = ((20_000, 20_000), [rectangle(100, 200, 19_000, 18_000)])
    with_giant, without = build(document(*ordinary, giant)), build(document(*ordinary))
    shards = [each.path / "masks" / "semantic" / "c.0.0.0.0" for each in (with_giant, without)]
    assert shards[0].stat().st_size < 2 * shards[1].stat().st_size
    assert np.array_equal(with_giant[7].semantic, without[7].semantic)
    assert np.count_nonzero(with_giant[300].semantic) == 18_900 * 17_800
