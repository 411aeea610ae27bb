"""The choice of which boxes a detector keeps."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchqual.record.choices.kinds import SCORES, Choice, Fit, Gaps, Scores, widened

OVERLAPS = "overlaps"
MOST_BOXES = 1024
"""Of those whose overlaps are sampled for their noise."""


@dataclass
class Suppression(Choice):
    """Non-maximum suppression: the boxes that no better one overlaps by more than a limit, the best first."""

    boxes: Tensor
    given: Tensor
    limit: float
    chosen: Tensor
    free_ties = True

    def __post_init__(self) -> None:
        self.shape, self.eps = tuple(self.given.shape), torch.finfo(self.given.dtype).eps

    def scores(self) -> dict[str, Scores]:
        some = widened(self.boxes[:MOST_BOXES])
        overlaps = _overlaps(some, some)
        return {SCORES: Scores(self.given, self.given), OVERLAPS: Scores(overlaps, overlaps)}

    def result(self, chosen: Tensor) -> Tensor:
        return chosen.to(self.chosen, copy=True)

    def accepts(self, chosen: Tensor) -> bool:
        if chosen.ndim != 1 or chosen.dtype != self.chosen.dtype or not 0 < len(chosen) == len(chosen.unique()):
            return False
        return bool(chosen.min() >= 0 and chosen.max() < len(self.given))

    def gaps(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """By box: in its scores, and in its overlaps."""
        scores, boxes = widened(self.given), widened(self.boxes)
        over = _overlaps(boxes, boxes[chosen]) - self.limit
        # A dropped box needs a kept one that is better and overlaps it. The one that comes nearest to both counts.
        worse, apart = (scores[:, None] - scores[chosen]).clamp_min(0), (-over).clamp_min(0)
        nearest = (worse / scores.abs().max().clamp_min(1e-30) + apart).argmin(1, keepdim=True)
        in_scores, in_overlaps = worse.gather(1, nearest)[:, 0], apart.gather(1, nearest)[:, 0]
        in_scores[chosen] = scores[chosen] - scores[chosen].cummin(0)[0]
        in_overlaps[chosen] = over[chosen].clamp_min(0).tril(-1).amax(1)
        return in_scores, in_overlaps

    def flips(self, chosen: Tensor, own: Tensor) -> tuple[int, dict[str, Gaps]]:
        shared = [each[torch.isin(each, other)] for each, other in ((chosen, own), (own, chosen))]
        count = len(chosen) + len(own) - 2 * len(shared[0]) + int((shared[0] != shared[1]).sum())
        sizes = widened(self.given).abs(), torch.full_like(widened(self.given), self.limit)
        found = {}
        for family, gaps, size in zip((SCORES, OVERLAPS), self.gaps(chosen), sizes, strict=True):
            places = gaps.nonzero()[:, 0]
            found[family] = Gaps(gaps[places], size[places], places)
        return count, found

    def fit(self, hint: Tensor, tolerance: Callable[[Tensor], Tensor]) -> Fit:
        in_scores, in_overlaps = self.gaps(hint)
        near = (in_scores <= tolerance(widened(self.given).abs())) & (in_overlaps <= self.limit / 2)
        return Fit(hint, float(near.all()), float((in_scores + in_overlaps).mean()))


def _overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """Intersection over union, of corners."""
    sides = torch.minimum(boxes[:, None, 2:], others[:, 2:]) - torch.maximum(boxes[:, None, :2], others[:, :2])
    shared = sides.clamp_min(0).prod(-1)
    areas = [(each[:, 2:] - each[:, :2]).prod(-1) for each in (boxes, others)]
    return (shared / (areas[0][:, None] + areas[1] - shared)).nan_to_num(0)
