"""A line is the scores along one axis, such as a row or a channel. A far smaller one has far less noise."""

import math

import torch
from torch import Tensor

from torchqual.record.choices.kinds import SCORES, Choice, widened
from torchqual.record.choices.trace import LineSample

LEAST_VALUES = 8
"""A line with fewer, as in a flat or a dead region, may be small by chance."""
MOST_LINES, MOST_SCORES = 64, 2**18
MASK = 2.0**64


class Lines:
    def __init__(self, choice: Choice, axis: int) -> None:
        values, sizes = choice.scores()[SCORES]
        self._stride = math.prod(values.shape[axis:][1:])
        self._scores = values.reshape(-1, values.shape[axis], self._stride)
        sizes = sizes.reshape(self._scores.shape).abs()
        largest = widened(sizes.masked_fill_(~(sizes < MASK), 0).amax(1))
        changes = (self._scores[:, 1:] != self._scores[:, :-1]).sum(1, dtype=torch.int32)
        self.sizes = largest.masked_fill(changes + 1 < LEAST_VALUES, math.inf).reshape(-1)
        self._results = choice.chosen.numel() // len(self.sizes)

    def through(self, places: Tensor) -> Tensor:
        """The number of the line behind each of these flat indices into the result."""
        return places // (self._results * self._stride) * self._stride + places % self._stride

    def sample(self, places: Tensor, gaps: Tensor) -> LineSample:
        """The lines that are likeliest to be small only because larger terms have cancelled."""
        count = min(MOST_LINES, MOST_SCORES // self._scores.shape[1], len(self.sizes))
        crossed = self.through(places)
        shares = (gaps / self.sizes[crossed]).nan_to_num(0)
        widest = torch.zeros_like(self.sizes).scatter_reduce_(0, crossed, shares.to(self.sizes), "amax")
        numbers = torch.cat([widest.topk(count).indices, self.sizes.topk(count, largest=False).indices]).unique()
        return LineSample(numbers.cpu(), self._at(numbers).cpu())

    def relative_noise(self, eager: LineSample) -> Tensor:
        """For each line of the sample that has a size, eager's largest error as a share of it."""
        numbers = eager.numbers.to(self.sizes.device)
        golden, sizes = self._at(numbers).cpu().double(), self.sizes[numbers].cpu()
        noise = (eager.scores.double() - golden).abs().masked_fill(~(golden.abs() < MASK), 0).nan_to_num(0, 0, 0)
        return (noise.amax(1) / sizes).nan_to_num(0, math.inf)[sizes.isfinite()]

    def _at(self, numbers: Tensor) -> Tensor:
        return self._scores[numbers // self._stride, :, numbers % self._stride]


def sample_lines(choice: Choice, other: Tensor) -> dict[int, LineSample]:
    """By axis, where eager is made to choose `other`."""
    if not (axes := [axis for axis, length in choice.axes().items() if LEAST_VALUES <= length <= MOST_SCORES]):
        return {}
    gaps, _, places = choice.flips(other, choice.chosen)[1][SCORES]
    return {axis: Lines(choice, axis).sample(places, gaps) for axis in axes}
