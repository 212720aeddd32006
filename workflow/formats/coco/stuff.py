"""COCO's stuff categories, whose files do not always mark them as such."""

from workflow.formats.documents import Role
from workflow.ids import Id

_COVER = (183, "other")

# From id 92 on: COCO-Stuff's, and then those that COCO panoptic merged.
_NAMES = """
banner blanket branch bridge building-other bush cabinet cage cardboard carpet ceiling-other
ceiling-tile cloth clothes clouds counter cupboard curtain desk-stuff dirt door-stuff fence
floor-marble floor-other floor-stone floor-tile floor-wood flower fog food-other fruit
furniture-other grass gravel ground-other hill house leaves light mat metal mirror-stuff moss
mountain mud napkin net paper pavement pillow plant-other plastic platform playingfield railing
railroad river road rock roof rug salad sand sea shelf sky-other skyscraper snow solid-other stairs
stone straw structural-other table tent textile-other towel tree vegetable wall-brick wall-concrete
wall-other wall-panel wall-stone wall-tile wall-wood water-other waterdrops window-blind
window-other wood other tree-merged fence-merged ceiling-merged sky-other-merged cabinet-merged
table-merged floor-other-merged pavement-merged mountain-merged grass-merged dirt-merged
paper-merged food-other-merged building-other-merged rock-merged wall-other-merged rug-merged
"""
_STUFF = set(enumerate(_NAMES.split(), 92))


def role_in_coco(category_id: Id, name: str) -> Role:
    """Both must be COCO's, for a category to be anything but a thing."""
    if (category_id, name) == _COVER:
        return Role.COVER
    return Role.STUFF if (category_id, name) in _STUFF else Role.THING
