"""The largest input that is accepted. The kernels' packed integers rely on these bounds."""

MAX_SIDE = 65_535
MAX_PIXELS = 2**30
MAX_STORED_BANDS = 1024
MAX_CLASSES = 65_534
MAX_LABEL = 2**24
MAX_OBJECTS_PER_IMAGE = 65_534
MAX_COORDINATE = 10**7
MAX_SPANS_PER_OBJECT = 2**26
MAX_FRAMES = 1_000_000  # of the videos of one file, which states only their number
MAX_ROIS = 2**20
MAX_MASK_SIZE = 1024
MAX_SAMPLE_RATIO = 64
# A gzip file or a zip's member may expand to this many bytes, and this many times its own size.
FREE_EXPANSION_BYTES = 16_000_000
MAX_EXPANSION = 200
MAX_KEYPOINTS = 1024  # of one object
