"""Whether the choices that differ from eager's were ties. docs/choices.md gives the rule."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torchqual.comparison.rule import most_flips, room
from torchqual.findings import Basis, Limit
from torchqual.record.bits import sample_of
from torchqual.record.choices.kinds import SCORES, Choice, Gaps, differing, widened
from torchqual.record.choices.lines import Lines
from torchqual.record.choices.trace import Made, Site

SAMPLE = 2**18
GAP, MEAN_GAP = 2.0, 2.0
"""Multiples of the peers' largest noise, and of their typical noise."""
LEAST_PEERS = 256
LOWEST, HIGHEST = -64, 64
"""Octaves. Anything larger is a mask, whose value depends on the dtype."""
BINS = 10


class Wrong(NamedTuple):
    """The choices of one site that were no ties."""

    places: int
    call: int
    repeat: int
    limit: Limit | None
    """None where golden never made that choice."""
    on_a_plateau: bool = False


@dataclass(frozen=True)
class SiteResult:
    site: Site
    choices: int
    flipped: int
    shares: list[int]
    in_doubt: bool
    """Whether rounding reaches its scores, it may break exact ties either way, or it draws."""
    in_target: bool
    led: bool
    wrong: Wrong | None


class _Flips(NamedTuple):
    found: Gaps
    shape: tuple[int, ...]
    call: tuple[int, int]
    lines: dict[int, Tensor]
    """By axis, the size of the line on which each lies."""


def _octaves(sizes: Tensor) -> Tensor:
    return widened(sizes).abs().log2().nan_to_num(HIGHEST).floor().clamp(LOWEST, HIGHEST).long().cpu() - LOWEST


class _Noise:
    """Eager's distance from golden, by the octave of the scores' size."""

    def __init__(self) -> None:
        self.count, self.total, self.squares, self.largest = torch.zeros(4, HIGHEST - LOWEST + 1, dtype=torch.float64)

    def add(self, eager: Tensor, golden: Tensor, sizes: Tensor) -> None:
        octaves = _octaves(sizes)
        noise = (eager.double() - golden.cpu().double()).abs().nan_to_num(0, 0, 0)
        noise = noise.masked_fill(octaves == HIGHEST - LOWEST, 0)
        # Exact scores, such as ReLU's zeros, are no samples of the noise.
        for sums, values in ((self.count, noise.sign()), (self.total, noise), (self.squares, noise.square())):
            sums.index_add_(0, octaves, values)
        self.largest.scatter_reduce_(0, octaves, noise, "amax")

    def of_peers(self, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """The largest and the typical noise among scores of about these sizes, with room for how few those are."""
        below = self.count.cumsum(0)
        # A score near zero is what is left of larger terms, so the smallest few hundred are all each other's peers.
        least = int((below >= min(LEAST_PEERS, float(below[-1]))).to(torch.uint8).argmax())
        largest, typical = torch.zeros(2, len(below), dtype=torch.float64)
        for octave in (octaves := _octaves(sizes)).unique().tolist():
            peers = slice(0 if octave <= least else max(octave - 2, 0), max(octave + 1, least) + 1)
            widening = room(max(float(self.count[peers].sum()), 1))
            largest[octave] = widening * self.largest[: peers.stop].max()
            # Flips gather where the noise is large, so each score counts by its noise.
            typical[octave] = widening * self.squares[peers].sum() / self.total[peers].sum().clamp_min(1e-300)
        return largest[octaves], typical[octaves]

    def relative(self) -> float:
        """The largest noise as a share of its score, among the large scores that have half of all the noise."""
        large = self.total.cumsum(0) >= self.total.sum() / 2
        return float((self.largest / 2.0 ** torch.arange(LOWEST, HIGHEST + 1))[large].max())


@dataclass
class _Site:
    """All the runs of one site share their samples of the noise, since one token's scores are few."""

    noise: dict[str, _Noise] = field(default_factory=lambda: defaultdict(_Noise))
    flips: dict[str, list[_Flips]] = field(default_factory=lambda: defaultdict(list))
    line_noise: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    """By axis, that of the sampled lines, each as a share of its size."""
    choices: int = 0
    flipped: int = 0
    flat: Counter[tuple[int, int]] = field(default_factory=Counter)
    """By call, the flips on a plateau."""
    golden_flipped: int = 0
    """How often golden would have chosen otherwise than eager."""
    eps: float = 0.0
    in_doubt: bool = False
    in_target: bool = False
    led: bool = True
    unmatched: Wrong | None = None


class Tally:
    def __init__(self) -> None:
        self._sites: dict[Site, _Site] = defaultdict(_Site)

    def add(self, made: Made, golden: Choice, call: tuple[int, int]) -> None:
        """`golden` is golden's run of the same operator, in which it has not yet been told what to choose."""
        site = self._sites[made.key[0]]
        site.choices += made.chosen.numel()
        site.eps, site.in_target, site.led = made.eps, site.in_target or made.in_target, site.led and made.led
        for family, scores in golden.scores().items():
            site.noise[family].add(made.scores[family], *(sample_of(each, SAMPLE) for each in scores))
        chosen = made.chosen.to(golden.chosen.device)
        own = chosen if made.own is None else made.own.to(chosen.device)
        flipped = int(differing(own, golden.chosen).sum()) if own.shape == golden.chosen.shape else 1
        site.golden_flipped += flipped
        site.in_doubt |= golden.free_ties or flipped > 0 or any(each.largest.any() for each in site.noise.values())
        site.in_doubt |= not made.scores or made.key[0].of_parameters
        if made.own is not None:
            count, found = golden.flips(chosen, own)
            site.flipped += count
            if (flat := golden.on_a_plateau(chosen, made.eps)) is not None:
                against_both = differing(chosen, own) & differing(chosen, golden.chosen)
                site.flat += Counter({call: int((flat & against_both).sum())})
            sizes = {}
            for axis, sample in made.lines.items():
                lines = Lines(golden, axis)
                site.line_noise[axis] += lines.relative_noise(sample).tolist()
                sizes[axis] = lines.sizes[lines.through(found[SCORES].places)].cpu()
            for family, gaps in found.items():
                on_host = Gaps(*(each.cpu() for each in gaps))
                site.flips[family].append(_Flips(on_host, tuple(chosen.shape), call, sizes))

    def add_unmatched(self, made: Made, call: tuple[int, int]) -> None:
        if made.own is not None:
            site = self._sites[made.key[0]]
            site.unmatched = site.unmatched or Wrong(1, *call, None)

    def results(self) -> list[SiteResult]:
        return [_result(name, site) for name, site in self._sites.items()]


def _result(name: Site, site: _Site) -> SiteResult:
    shares, wrong = torch.zeros(BINS), site.unmatched
    for family, flips in site.flips.items():
        gaps, sizes, _ = (torch.cat(parts) for parts in zip(*(each.found for each in flips), strict=True))
        if not len(gaps):
            continue
        largest, typical = site.noise[family].of_peers(sizes)
        last_place = site.eps * sizes.double().nan_to_num(0, 0, 0) * bool(site.noise[family].largest.any())
        allowed = torch.maximum(GAP * torch.minimum(largest, _noise_of_lines(site, family)), last_place)
        used = (gaps / allowed).nan_to_num(0, math.inf)
        shares += used[used <= 1].float().histc(BINS, 0, 1)
        wrong = wrong or _too_far(flips, gaps, allowed, used)
        wrong = wrong or _too_far_on_average(flips, gaps, torch.maximum(MEAN_GAP * typical, last_place / 2))
    if not wrong and (flat := site.flat.total()) > (most := most_flips(site.golden_flipped)):
        wrong = Wrong(flat, *next(iter(site.flat)), Limit("flips", flat, most, Basis.RULE), on_a_plateau=True)
    return SiteResult(
        name, site.choices, site.flipped, shares.int().tolist(), site.in_doubt, site.in_target, site.led, wrong
    )


def _noise_of_lines(site: _Site, family: str) -> Tensor:
    """For each flip, what the size of its smallest line leaves room for. Its peers may be near zero in larger lines."""
    least = site.noise[family].relative()
    shares = {axis: max(least, room(len(each)) * max(each)) for axis, each in site.line_noise.items() if each}
    limits = []
    for run in site.flips[family]:
        limits.append(torch.full_like(run.found.gaps, math.inf, dtype=torch.float64))
        for axis in run.lines.keys() & shares.keys():
            limits[-1] = limits[-1].fmin(shares[axis] * run.lines[axis])
    return torch.cat(limits)


def _too_far(flips: list[_Flips], gaps: Tensor, allowed: Tensor, used: Tensor) -> Wrong | None:
    if not (used > 1).any():
        return None
    worst = index = int(used.argmax())
    for run in flips:
        if index < len(run.found.places):
            break
        index -= len(run.found.places)
    place = run.found.places[index]
    where = [int(each) for each in torch.unravel_index(place, run.shape)] if place < math.prod(run.shape) else []
    return Wrong(
        int((used > 1).sum()),
        *run.call,
        Limit("gap", float(gaps[worst]), float(allowed[worst]), Basis.RULE, str(where)),
    )


def _too_far_on_average(flips: list[_Flips], gaps: Tensor, allowed: Tensor) -> Wrong | None:
    """An image that is a few grey levels too dark has no pixel further off than the noisiest one."""
    share = float((gaps / allowed).nan_to_num(0).mean()) / room(len(gaps.unique()))  # equal scores flip together
    mean = float(gaps.mean())
    return Wrong(len(gaps), *flips[0].call, Limit("mean gap", mean, mean / share, Basis.RULE)) if share > 1 else None
