"""What an encoder settles before it sees a frame: how many components to keep, and how many streams to write."""

from math import ceil
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvcompress.codecs.transform.matrices import kept_at_least
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.side import MOST_STRIPES, STRIPE_TOKENS
from kvcompress.codecs.transform.tables import deviations_in_steps

# In steps. A component with a smaller standard deviation nearly always rounds to zero.
_NARROWEST_KEPT = 0.16
# The few tokens with the finest steps have use for narrower ones too, which are kept up to half of the components.
_NARROWEST_OF_USE = 0.06
# A stream costs about 100 bytes.
_LEAST_STREAM_BYTES = 8192

# In squared steps: what rounding leaves. A frame keeps every component if a token's dropped ones pass it on average.
MOST_DROPPED = 1 / 12


class Plan(NamedTuple):
    step: int  # a log-scale index
    kept: int
    per_stream: int  # stripes
    token_bytes: float  # what the profile expects
    deviation: float  # in steps: the root mean square of a row's coefficients

    @classmethod
    def of(cls, spreads: NDArray[np.int16], step: int) -> Self:
        """`spreads` are those of all of a group's components."""
        deviations = deviations_in_steps(spreads, step).astype(np.float64)
        of_use = min(int((deviations > _NARROWEST_OF_USE).sum()), len(spreads) // 2)
        needed = max(int(np.flatnonzero(deviations > _NARROWEST_KEPT).max(initial=0)) + 1, of_use)
        token_bytes = float(np.log2(1 + 12 * deviations**2).sum()) / 16
        per_stream = ceil(_LEAST_STREAM_BYTES / max(STRIPE_TOKENS * token_bytes, 1))
        deviation = float(np.square(deviations).mean()) ** 0.5
        return cls(step, kept_at_least(needed, len(spreads)), min(per_stream, MOST_STRIPES), token_bytes, deviation)


def plan_for(profile: Profile, group: int, step: int) -> Plan:
    return profile.matrices.cached(("plan", group, step), lambda: Plan.of(profile.spreads(group), step))
