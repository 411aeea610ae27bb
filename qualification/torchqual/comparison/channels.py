"""Small channels beside large ones, such as scores beside boxes in pixels: each is judged at its own scale.

A channel is one index of one axis. Its own noise may be small by luck, so it is allowed that of its peers: the
channels of about its size. docs/rule.md gives the reasons for each constant.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchqual.comparison.measure import Measurement, Reader
from torchqual.comparison.precision import FLOAT32, Precision, least_step
from torchqual.comparison.spread import MOST_SLICES
from torchqual.findings import Basis, Limit

PEER_OCTAVES = 2
# Multiples of the peers' noise.
MEAN, MAX = 4.0, 8.0
ODDS = 1e6
"""Against n samples of the noise all being ODDS ** (1 / n) times too small."""
ALONE = 24.0
"""The room of a channel without peers. All its elements may share one error, which is then one sample."""
RESAMPLES = 7
"""The samples that a caller who resamples will have: eager's own and six draws."""
ONLY_ROUNDING = 1 / 4
"""A channel with more noise than this share of its size has cancelled, and has no scale of its own."""

# Without golden.
GAP = 16.0
LEAST_ELEMENTS = 8
GROSS = 0.5


@dataclass(frozen=True)
class Profile:
    """Of one quantity, for each channel of an axis. In float64, on the host."""

    mean: Tensor
    max: Tensor


def rule_limits(
    samples: Sequence[Measurement], precision: Precision, dtype: torch.dtype, *, resampled: bool
) -> list[Limit]:
    """The channel that comes nearest to its limit. `samples` are the candidate's measurement, then further draws."""
    measured, *draws = samples
    if not (axes := _uneven_axes(measured)):
        return []
    sizes, noises, errors = _profiles(measured.reader, axes, _size, _noise, _error)
    drawn = [_profiles(draw.reader, axes, _noise)[0] for draw in draws]
    runs = RESAMPLES if resampled and not draws else len(samples)
    least = _least_error(measured, precision, dtype)
    limits = []
    for axis in axes:
        size, noise = sizes[axis], noises[axis]
        for each in drawn:
            noise = Profile(noise.mean.maximum(each[axis].mean), noise.max.maximum(each[axis].max))
        elements = measured.size.count // len(size.mean)
        allowed = _allowed(size, noise, elements, runs, precision)
        judged = noise.mean < ONLY_ROUNDING * size.mean
        for name, error, limit in (
            ("channel mean", errors[axis].mean, allowed.mean),
            ("channel max", errors[axis].max, allowed.max),
        ):
            limits += _nearest(name, error, limit + least, judged, Basis.RULE, measured, axis)
    return sorted(limits, key=lambda limit: limit.used)[-1:]


def direct_limits(measured: Measurement, precision: Precision, dtype: torch.dtype) -> list[Limit]:
    """Without golden, a small channel may be all that rounding left of large terms, and then may be wholly off.

    So only those are judged that cannot be: far below the others, as no spread of like values is, and above zero
    throughout, as no residue is.
    """
    if not (axes := _uneven_axes(measured)):
        return []

    def uses_last_bits(sides: list[Tensor]) -> Tensor:
        eps = max(precision.eps, torch.finfo(dtype).eps)
        return (torch.frexp(sides[1]).mantissa / (2 * eps)).frac_().abs_()

    quantities = _eager_size, _negated_eager, uses_last_bits, _difference
    sizes, negated, last_bits, errors = _profiles(measured.reader, axes, *quantities)
    share = min(GROSS, GAP * precision.direct[2])
    least = _least_error(measured, precision, dtype)
    limits = []
    for axis in axes:
        size, lowest = sizes[axis], -negated[axis].max
        elements = measured.size.count // len(size.mean)
        small, positive = _below_a_gap(size.mean), lowest > 0
        # The difference of two large numbers has only a few bits.
        judged = small & positive & (last_bits[axis].max > 0)
        if elements > 1:
            judged &= _varies_by_itself(_corner(measured.reader.tensors[1], axis), size, lowest, dtype)
        together = bool(positive[small].all()) and int(small.sum()) * elements >= LEAST_ELEMENTS
        if elements >= LEAST_ELEMENTS or together:
            allowed = share * size.mean + least
            limits += _nearest("channel mean", errors[axis].mean, allowed, judged, Basis.DIRECT, measured, axis)
    return sorted(limits, key=lambda limit: limit.used)[-1:]


def _allowed(size: Profile, noise: Profile, elements: int, runs: int, precision: Precision) -> Profile:
    """By the noise of each channel's peers, with room for how few samples of it there are."""
    last_place = precision.floor * precision.eps / 4  # so that an exact channel does not demand the same
    mean, peak = noise.mean + last_place * size.mean, noise.max + last_place * size.max
    live = size.mean > 0
    exponents = torch.frexp(size.mean).exponent
    octaves, octave_of = exponents.unique(return_inverse=True)
    distance = (octaves[:, None] - octaves).abs()
    near = (distance <= PEER_OCTAVES).double()
    # Channels further off count in proportion, since noise is rarely a smaller share of a smaller value.
    weight = near.maximum(2.0 ** -distance.double())

    def by_octave(values: Tensor, reduction: str) -> Tensor:
        return values.new_zeros(len(octaves)).scatter_reduce(0, octave_of, values.where(live, 0), reduction)

    def of_peers(values: Tensor) -> Tensor:
        return (weight * by_octave(values, "amax")).amax(1)

    # Noise that a few elements carry is as many samples as those, and no more.
    samples = runs * near @ by_octave(elements * mean / peak, "sum")
    peers = runs * near @ by_octave(torch.ones_like(mean), "sum")
    room = (ODDS ** (1 / samples.clamp(min=1))).maximum(ALONE ** (1 / peers.clamp(min=1)))
    # The mean of a few elements is nearly their maximum, however well the noise is known.
    multiple = (MEAN * room).clamp(min=MEAN + (MAX - MEAN) / math.sqrt(elements))
    return Profile((multiple * of_peers(mean))[octave_of], (MAX * room * of_peers(peak))[octave_of])


def _below_a_gap(sizes: Tensor) -> Tensor:
    """The channels under the highest gap in size, dead ones apart."""
    ordered = sizes[sizes > 0].sort().values
    under_gaps = ordered[:-1][ordered[1:] >= GAP * ordered[:-1]]
    return (sizes > 0) & (sizes <= (under_gaps[-1] if len(under_gaps) else 0.0))


def _corner(eager: Tensor, axis: int) -> Tensor:
    """The first few elements of each channel, as rows."""
    corner, room = eager.movedim(axis, 0), LEAST_ELEMENTS
    for other in range(1, corner.ndim):
        corner = corner.narrow(other, 0, min(corner.shape[other], room))
        room = max(room // corner.shape[other], 1)
    return corner.reshape(len(corner), -1).cpu().double()


def _varies_by_itself(corner: Tensor, size: Profile, lowest: Tensor, dtype: torch.dtype) -> Tensor:
    """A constant, or a multiple of the largest channel, has a single factor of its own, which may have cancelled."""
    top, tolerance = int(size.mean.argmax()), 2 * torch.finfo(dtype).eps + 1e-5
    peak = size.max / size.mean
    # Long channels of one distribution have the same peak too, but not the same elements.
    shapes = corner / size.mean[:, None]
    alike = peak.isclose(peak[top], rtol=tolerance, atol=0) & shapes.isclose(shapes[top], rtol=2 * tolerance).all(1)
    return (lowest < size.max) & ~alike


def _least_error(measured: Measurement, precision: Precision, dtype: torch.dtype) -> float:
    """A kernel may compute tanh, erf or log1p to the last place of 1, however small the result."""
    near_one = 4 * min(precision.eps, FLOAT32.eps) * min(measured.size.max, 1.0)
    return near_one + FLOAT32.floor * least_step(dtype)


def _nearest(
    name: str, error: Tensor, allowed: Tensor, judged: Tensor, basis: Basis, measured: Measurement, axis: int
) -> list[Limit]:
    if not judged.any():
        return []
    index = int((error / allowed).where(judged, -1).argmax())
    where = ", ".join(str(index) if other == axis else ":" for other in range(measured.reader.tensors[0].ndim))
    return [Limit(name, float(error[index]), float(allowed[index]), basis, f"[{where}]")]


def _uneven_axes(measured: Measurement) -> list[int]:
    """Where all channels are peers, the limits on the whole output say the same, and a pass over it is saved."""
    size, axes = measured.size, []
    for axis, length in enumerate(measured.reader.tensors[0].shape):
        least = size.least_slices.get(axis)
        even = least is not None and size.slices[f"axis {axis}"].value <= 2**PEER_OCTAVES * least
        if 1 < length <= MOST_SLICES and not even:
            axes.append(axis)
    return axes


def _profiles(
    reader: Reader, axes: list[int], *quantities: Callable[[list[Tensor]], Tensor]
) -> list[dict[int, Profile]]:
    """For each quantity, its profile along each of `axes`."""
    shape = reader.tensors[0].shape
    sums = {axis: torch.zeros(len(quantities), shape[axis], dtype=torch.float64, device=reader.device) for axis in axes}
    peaks = {axis: torch.full_like(total, -torch.inf) for axis, total in sums.items()}
    for block in reader.plan:
        sides = reader.load(block)
        for row, quantity in enumerate(quantities):
            values = quantity(sides)[None]  # so that a vector too has an axis to reduce
            for axis in axes:
                others = [other for other in range(values.ndim) if other != axis + 1]
                sums[axis][row, block[axis]].add_(values.sum(others))
                peak = peaks[axis][row, block[axis]]
                peak.copy_(peak.maximum(values.amax(others)))
    means = {axis: total.cpu() * (reader.unit * shape[axis] / shape.numel()) for axis, total in sums.items()}
    maxima = {axis: peak.cpu() * reader.unit for axis, peak in peaks.items()}
    return [{axis: Profile(means[axis][row], maxima[axis][row]) for axis in axes} for row in range(len(quantities))]


def _size(sides: list[Tensor]) -> Tensor:
    return sides[2].abs()


def _noise(sides: list[Tensor]) -> Tensor:
    return (sides[1] - sides[2]).abs_()


def _error(sides: list[Tensor]) -> Tensor:
    return (sides[0] - sides[2]).abs_()


def _eager_size(sides: list[Tensor]) -> Tensor:
    return sides[1].abs()


def _negated_eager(sides: list[Tensor]) -> Tensor:
    return -sides[1]


def _difference(sides: list[Tensor]) -> Tensor:
    return (sides[0] - sides[1]).abs_()
