"""Read the label set, the label map or the other store that `masks.labels` may name."""

from workflow.annotations.label_maps import LabelEntry, LabelMap
from workflow.config import LABEL_RULES, LABEL_SETS, Masks
from workflow.errors import ConfigError
from workflow.io.files import Locator
from workflow.io.locations import absolute, is_url
from workflow.io.urls import shown
from workflow.store.joined_manifests import join_manifests
from workflow.store.manifest import COMMIT_KEY
from workflow.store.saved_views import find_stores, saved_view_at


def read_label_map(masks: Masks, locator: Locator) -> LabelMap | None:
    location = masks.labels
    if isinstance(location, tuple) or location in LABEL_RULES:
        return None
    if location in LABEL_SETS:
        return LabelMap.built_in(location, masks.first_label)
    root, file = absolute(location), locator.file(location)
    options = locator.options_for(root)
    if saved_view_at(root, options) is None and not (
        file.beside(COMMIT_KEY, up=0).exists() if is_url(root) else file.is_folder()
    ):
        return LabelMap.from_caffe(file, first=masks.first_label)
    stores = find_stores(root, options)[0]
    manifest, _ = join_manifests([(shown(each.location), each.manifest) for each in stores])
    if (theirs := manifest.job.settings["masks.unlabelled"]) != masks.unlabelled:
        raise ConfigError(
            f'{file.name}: its labels go with masks.unlabelled = "{theirs}". Set that here too.'
        )
    classes = [LabelEntry(c.label, c.name, c.category_id, c.is_stuff) for c in manifest.classes]
    return LabelMap(file.name, classes)
