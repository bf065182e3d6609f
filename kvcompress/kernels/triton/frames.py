"""The job that the transform's kernels share: one frame. Their arrays have room for 256 tokens after its sink."""

from kvcompress.kernels.triton.launch import job_type, place_of

FRAME = job_type(
    "start",  # the position of the first token after the sink
    "tokens",  # after the sink
    "kept",
    "step",  # a log-scale index
    "per_stream",
    "segments",  # the address of its group's `SEGMENT`s
    "segment_count",
    "mean",  # float32 [columns]
    "scales",  # float32 [columns]: of a row's values when decoding, and their whitening when encoding
    "spreads",  # int16 [components]
    "stripe_shifts",  # int8 [stripes]
    "band_shifts",  # int8 [bands]
    # Only for decoding: the addresses between which the streams lie.
    ("streams", "i8", 9),
    # Only for encoding.
    "deviations",  # float32 [kept], in steps
    "size_weights",  # float32 [kept]
    "link_weights",  # float32 [live], a multiple of 16
    "live",
    ("worthwhile", "f8"),
    ("importance", "f8"),  # the log-scale offset of a token's step, for each step of its first probe
    ("edges", "f8"),  # the same, for each unit of its nearness to the cache's edges
    "end",  # of the cache
)
START = place_of(FRAME, "start")
TOKENS = place_of(FRAME, "tokens")
KEPT = place_of(FRAME, "kept")
STEP = place_of(FRAME, "step")
PER_STREAM = place_of(FRAME, "per_stream")
SEGMENTS = place_of(FRAME, "segments")
SEGMENT_COUNT = place_of(FRAME, "segment_count")
MEAN = place_of(FRAME, "mean")
SCALES = place_of(FRAME, "scales")
SPREADS = place_of(FRAME, "spreads")
STRIPE_SHIFTS = place_of(FRAME, "stripe_shifts")
BAND_SHIFTS = place_of(FRAME, "band_shifts")
STREAMS = place_of(FRAME, "streams")
DEVIATIONS = place_of(FRAME, "deviations")
SIZE_WEIGHTS = place_of(FRAME, "size_weights")
LINK_WEIGHTS = place_of(FRAME, "link_weights")
LIVE = place_of(FRAME, "live")
WORTHWHILE = place_of(FRAME, "worthwhile")
IMPORTANCE = place_of(FRAME, "importance")
EDGES = place_of(FRAME, "edges")
END = place_of(FRAME, "end")
FRAME_LENGTH = place_of(FRAME)
