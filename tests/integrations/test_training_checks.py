"""The causes for which a data set has no instances."""

import pytest
from documents import document, rectangle

from workflow.errors import InputError
from workflow.integrations.training_checks import require_instances


def test_each_cause_of_having_no_instances_is_named(build):
    stuff, crowd = rectangle(0, 0, 4, 4, category_id=3), rectangle(0, 0, 4, 4, iscrowd=1)
    box, whole = {"bbox": [1, 1, 2, 2], "segmentation": []}, rectangle(4, 4, 8, 8)
    images = [], [stuff], [stuff, crowd], [crowd, box], [whole]
    source = document(*(((8, 8), entries) for entries in images))
    source["categories"][2]["isthing"] = 0
    dataset = build(source, config={"objects.missing_mask": "none"})
    causes = ["no objects", "semantic masks", "crowds or stuff", "missing_mask", "classes="]
    for count, cause in enumerate(causes, 1):
        with pytest.raises(InputError, match=cause):
            require_instances(dataset[:count], labels=[2])
    require_instances(dataset, labels=[1])
    require_instances(dataset[:4], with_masks=False)
