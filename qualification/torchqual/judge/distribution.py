"""Whether two sides' results under many seeds could come from one distribution.

Each seed gives some figures, and Welch's t compares the sides' means of each. The threshold is so high that chance
raises fewer than one alarm in a million figures.
"""

import math
from collections.abc import Iterator

from torch import Tensor

from torchqual.comparison import Precision
from torchqual.findings import CheckId, Finding, Kind
from torchqual.record.draws import Draws

T_LIMIT, T_LIMIT_OF_AN_ELEMENT = 7.0, 10.0
SHAPE_TOLERANCE = 0.03
"""For figures without a unit, such as a correlation or the share of zeros."""


def wrong_distributions(candidate: Draws, eager: Draws, precision: Precision) -> Iterator[Finding]:
    gradients = [drawn.samples for place, drawn in eager.items() if place.is_gradient]
    sizes = sorted(_rms(samples) for samples in gradients if samples is not None)
    for place, (theirs, varies) in eager.items():
        check = CheckId.GRADIENTS if place.is_gradient else CheckId.ERROR
        if theirs is None or not theirs.numel() or place not in candidate:
            continue  # the comparison of structure speaks for a tensor that is missing
        ours = candidate[place].samples
        if ours is None or ours.shape != theirs.shape:
            text = "its shape under other seeds is not eager's"
            yield Finding(CheckId.STRUCTURE, Kind.SHAPE, text, call=place.call, path=place.path)
        elif theirs.isfinite().all() and not ours.isfinite().all():
            text = "is not finite under some seeds, and eager's always is"
            yield Finding(CheckId.FINITE, Kind.NON_FINITE, text, call=place.call, path=place.path)
        elif varies or candidate[place].varies:  # else its values have been compared, near ties and all
            # A gradient that cancels to nothing is rounding at the size of the others.
            size = max(_rms(theirs), sizes[len(sizes) // 2] if place.is_gradient else 0.0)
            if fault := _difference(_finite(ours), _finite(theirs), size, precision):
                yield Finding(check, Kind.DISTRIBUTION, fault, call=place.call, path=place.path)


def _difference(ours: Tensor, theirs: Tensor, size: float, precision: Precision) -> str | None:
    rounding = precision.direct[0] / 2 * size
    sizes, shapes = _sizes(theirs), _shapes(theirs)
    figures = [(name, one, sizes[name], rounding) for name, one in _sizes(ours).items()]
    if min(_rms(each[::2] - each[1::2]) for each in (ours, theirs)) > 8 * rounding:  # else rounding shapes the noise
        figures += [(name, one, shapes[name], SHAPE_TOLERANCE) for name, one in _shapes(ours).items()]
    # A direction that half of the seeds suggest is tested on the other half, which finds a shift that is spread thin.
    half = len(ours) // 2
    shift = ours[:half].mean(0) - theirs[:half].mean(0)
    along = [_rows(each[half:] * shift.sign()).mean(1) for each in (ours, theirs)]
    figures.append(("mean along the direction of the shift", along[0], along[1], 2 * rounding))
    for name, one, other, tolerance in figures:
        if _t(one, other, tolerance) > T_LIMIT:
            return (
                f"over {len(ours)} seeds its {name} is {float(one.mean()):.4g}, and eager's {float(other.mean()):.4g}"
            )
    one, other = _rows(ours), _rows(theirs)
    t = _t(one, other, precision.direct[2] * size + precision.direct[0] * other.mean(0).abs())
    if t.max() > T_LIMIT_OF_AN_ELEMENT:
        means = [float(each[:, t.argmax()].mean()) for each in (one, other)]
        return f"over {len(ours)} seeds one element's mean is {means[0]:.4g}, and eager's {means[1]:.4g}"
    return None


def _sizes(drawn: Tensor) -> dict[str, Tensor]:
    """Figures in the tensor's own unit."""
    rows, noise = _rows(drawn), _rows(drawn[::2] - drawn[1::2])
    return {
        "mean": rows.mean(1),
        "RMS": rows.square().mean(1).sqrt(),
        "mean size": rows.abs().mean(1),
        "spread between seeds": noise.square().mean(1).sqrt(),
        "mean distance between seeds": noise.abs().mean(1),
    }


def _shapes(drawn: Tensor) -> dict[str, Tensor]:
    """Figures without a unit."""
    noise = drawn[::2] - drawn[1::2]
    power = _rows(noise).square().mean(1).clamp_min(1e-300)
    centred = _rows(drawn - drawn.mean(0))
    figures = {"share of zeros": (_rows(drawn) == 0).double().mean(1)}
    if centred.shape[1] >= 64:
        figures["skew"] = (centred / centred.square().mean(1, keepdim=True).sqrt().clamp_min(1e-300)).tanh().mean(1)
    for axis in range(1, drawn.ndim):
        if (length := drawn.shape[axis] - 1) > 0:
            neighbours = noise.narrow(axis, 0, length) * noise.narrow(axis, 1, length)
            figures[f"noise's correlation along axis {axis - 1}"] = _rows(neighbours).mean(1) / power
    return figures


def _t(one: Tensor, other: Tensor, tolerance: float | Tensor) -> Tensor:
    excess = ((one.mean(0) - other.mean(0)).abs() - tolerance).clamp_min(0)
    return (excess / ((one.var(0) + other.var(0)) / len(one)).sqrt()).nan_to_num(0, math.inf)


def _rows(drawn: Tensor) -> Tensor:
    return drawn.reshape(len(drawn), -1)


def _finite(drawn: Tensor) -> Tensor:
    return drawn.double().nan_to_num(0, 0, 0)


def _rms(drawn: Tensor) -> float:
    return float(_finite(drawn).square().mean().sqrt().nan_to_num(0))
