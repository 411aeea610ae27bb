"""The rule: the candidate may be only a small multiple as far from golden as eager is."""

import math
from collections.abc import Sequence

import torch

from torchqual.comparison.bounds import Bounds
from torchqual.comparison.measure import Measurement
from torchqual.comparison.precision import Precision, least_step
from torchqual.comparison.spread import Spread
from torchqual.findings import Basis, Limit

# Multiples of eager's own statistic.
MEAN, P99, MAX, SLICE, SLICE_BIAS = 2.0, 2.0, 4.0, 3.0, 2.0
# A second run of a model with atomics lands about as far from the first as the candidate may.
REPEAT = 3.0
# Of the output's RMS: a lone element or a solid patch may always be this far off.
GROSS = 0.5


def room(count: float) -> float:
    """Few samples estimate the noise poorly: 9 for one element, 1.8 for a hundred, 1.08 for ten thousand."""
    return 1 + 8 / math.sqrt(count)


def most_flips(goldens: int) -> int:
    """How many choices may differ from eager's, going by how many of golden's do."""
    return int(2 * (count := max(goldens, 1)) * room(count))


def rounding_noise(samples: Sequence[Measurement], precision: Precision, scale: float) -> list[Spread]:
    """Those of eager's distances from golden that are small enough to be rounding.

    `scale` is the size of the terms, for results that cancel to almost nothing.
    """
    size = max(sample.size.rms for sample in samples)
    # What vanishes at a higher precision is a zero plus rounding, which grows with the number of terms.
    zero = 1000 * size < max((sample.noise.rms for sample in samples if sample.noise), default=0.0)
    share = min(8, 4096 * precision.eps) if zero else min(precision.ceiling, precision.cancelling * precision.eps)
    ceiling = max(precision.ceiling * size, share * scale)
    return [sample.noise for sample in samples if sample.noise and sample.noise.rms <= ceiling]


def rule_limits(
    measured: Measurement, noises: Sequence[Spread], precision: Precision, dtype: torch.dtype, scale: float
) -> list[Limit]:
    error, size = measured.error, measured.size
    assert error is not None
    small = _small_output_room(size.count, precision)
    # A result that cancelled to nothing has no last place of its own: its terms' is used. One that is merely small has.
    cancelled = size.rms <= min(precision.eps * scale, 2 * max(noise.rms for noise in noises))
    least = least_step(dtype) + (_residue(precision) * scale if cancelled else 0.0)

    def floor(magnitude: float, ulps: float) -> float:
        return ulps * small * (precision.eps * magnitude + least)

    def noise(statistic: float, spread: Spread) -> float:
        # Sparse noise, as on the edge of a matte, is fewer samples than it has elements.
        samples = spread.count * (spread.mean / spread.rms) ** 2 if spread.rms else spread.count
        return statistic * room(len(noises) * max(samples, math.sqrt(spread.count)))

    def limit(name: str, value: float, allowed: list[float], at_least: float, where: str = "") -> Limit:
        return Limit(name, value, max([*allowed, at_least]), Basis.RULE, where)

    peak = floor(size.max, 2 * precision.floor)
    limits = [
        limit("mean", error.mean, [noise(MEAN * n.mean, n) for n in noises], floor(size.mean, precision.floor)),
        limit("p99", error.p99, [noise(P99 * n.p99_low, n) for n in noises], peak),
        limit("max", error.max, [noise(MAX * n.max, n) for n in noises], peak, str(list(measured.worst_error))),
        limit(
            "bias",
            abs(error.bias),
            [noise(max(n.rms, MEAN * abs(n.bias)), n) for n in noises],
            # An error that all elements share, as from one sum that divides them, biases only as far as they do.
            floor(max(abs(size.bias), size.mean / 4), precision.bias_floor),
        ),
    ]
    slices = [
        limit(
            "worst slice" if family.startswith("axis") else f"worst {family}",
            worst.value,
            [noise(SLICE * n.slices[family].value, n) for n in noises],
            floor(size.slices[family].value, 1.5 * precision.floor),
            worst.where,
        )
        for family, worst in error.slices.items()
    ]
    biases = [
        limit(
            "slice bias",
            worst.value,
            [
                room(worst.size) * max(SLICE_BIAS * n.slice_biases[family].value, n.slices[family].value, n.rms)
                for n in noises
            ],
            room(worst.size) * floor(size.slices[family].value, precision.bias_floor),
            worst.where,
        )
        for family, worst in error.slice_biases.items()
    ]
    gross = [
        limit(
            family,
            worst.value,
            [
                noise(max(MAX * n.p99, n.max / 2 if worst.size == 1 else 0.0, MAX * n.outliers[family].value), n)
                for n in noises
                if family in n.outliers
            ],
            max(GROSS * size.rms, peak),
            worst.where,
        )
        for family, worst in error.outliers.items()
    ]
    return limits + [max(group, key=lambda each: each.used) for group in (slices, biases, gross) if group]


def direct_limits(
    measured: Measurement, repeats: Sequence[Spread], precision: Precision, dtype: torch.dtype, scale: float
) -> list[Limit]:
    """Against eager alone. `repeats` are the distances between runs of eager."""
    size = measured.eager_rms or scale * precision.eps
    mean, p99, largest = (share * size + least_step(dtype) for share in precision.direct)
    if measured.noise is None:  # else `size` describes a golden that is not believed
        largest = max(largest, 4 * precision.floor * precision.eps * measured.size.max)
    elif scale and measured.noise.rms <= GROSS * measured.size.rms:
        # A noisy gradient has a few elements far above its RMS, and so has its noise.
        largest = max(largest, MEAN * measured.noise.max)
    allowed = {
        name: max([limit, *(REPEAT * room(repeat.count) * getattr(repeat, name) for repeat in repeats)])
        for name, limit in (("mean", mean), ("p99", p99), ("max", largest))
    }
    return _against_eager(measured, allowed, Basis.DIRECT)


def bounds_limits(measured: Measurement, bounds: Bounds) -> list[Limit]:
    return _against_eager(measured, bounds.limits, Basis.BOUNDS)


def sensitivity(measured: Measurement, limits: Sequence[Limit]) -> dict[str, float]:
    """The least faults that fail whichever way they point, and wherever they fall."""
    biases, spikes = [], []
    for limit in limits:
        spread = measured.error if limit.basis == Basis.RULE and measured.error else measured.difference
        allowed = limit.allowed * (measured.eager_rms if limit.statistic == "relative_rms" else 1.0)
        if limit.statistic == "bias":
            biases.append(allowed + abs(spread.bias))
        elif limit.statistic in ("mean", "relative_rms"):
            biases.append(allowed + spread.mean)
            spikes.append((allowed + spread.mean) * spread.count)
        elif limit.statistic == "max":
            biases.append(allowed + spread.max)
            spikes.append(allowed + spread.max)
    return {name: min(found) for name, found in (("bias", biases), ("local", spikes)) if found}


def _against_eager(measured: Measurement, allowed: dict[str, float], basis: Basis) -> list[Limit]:
    apart = measured.difference
    relative = math.inf if apart.rms else 0.0
    if measured.eager_rms:
        relative = apart.rms / measured.eager_rms
    values = {"mean": apart.mean, "p99": apart.p99, "max": apart.max, "relative_rms": relative}
    where = str(list(measured.worst_difference))
    return [Limit(name, values[name], limit, basis, where if name == "max" else "") for name, limit in allowed.items()]


def _small_output_room(count: int, precision: Precision) -> float:
    # Nine units in the last place of a 16-bit number would be several per cent.
    return room(count) if precision.eps < 1e-6 else 1 + 2 / math.sqrt(count)


def _residue(precision: Precision) -> float:
    # In 16 bits the terms' own rounding is what remains. In fp32 so is that of adding them, which is more.
    return precision.eps * (32 if precision.eps < 1e-6 else 1)
