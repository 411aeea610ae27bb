"""Even samples of a flattened tensor."""

import itertools
import math


def sample_step(total: int, count: int) -> int:
    """For about `count` of `total` elements. A step with a factor of the rows' length would keep to a few columns."""
    return next(step for step in itertools.count(max(total // count, 1)) if math.gcd(step, total) == 1)
