"""The command, but with its first input cut into many ranges, so that faults can hit indexing."""

import os
import sys

from workflow.annotations.index.large_files import Cutting
from workflow.cli import main
from workflow.tasks import inputs

RANGES = 100

if __name__ == "__main__":
    size = os.path.getsize(sys.argv[2]) // RANGES
    inputs.CUTTING = Cutting(block=size // 4, large=0, task=size)
    main()
