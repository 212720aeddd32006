import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from oracles import CASES

pytestmark = pytest.mark.slow


def test_the_wheel_holds_all_that_a_preset_run_needs(tmp_path):
    [wheel] = WheelBuilder(str(Path(__file__).parents[1])).build(
        directory=str(tmp_path), versions=["standard"]
    )
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert (tmp_path / "site" / "workflow" / "gpu" / "kernels.cu").is_file()
    program = (
        "import sys, workflow; from workflow.config import load_config; import workflow.cli;"
        "print(workflow.__file__, load_config('dali').masks.overlap); workflow.run"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=CASES, env=environment, text=True
    )
    assert output.startswith(str(tmp_path / "site"))
    assert output.split()[-1] == "highest-label"
