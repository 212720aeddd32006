import json
import os
import subprocess
import sys
from pathlib import Path


def test_mutated_files_give_a_right_store_or_our_error(tmp_path):
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, Path(__file__).with_name("mutations.py"), tmp_path, "200"]
    result = subprocess.run(command, env=os.environ | checked, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert outcomes["compared"] > 300
    assert outcomes["refused"] > 30
