"""Finds, among what was seen of a candidate, its result for one of eager's choices.

A wrong match costs only a pass: whatever is taken must still prove to be a tie against golden.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from torchqual.record.bits import sample_of
from torchqual.record.choices.kinds import SCORES, Choice, Fit, Parameters, differing, widened
from torchqual.record.choices.suppression import Suppression
from torchqual.record.choices.trace import Hint

FINGERPRINT = 256
MOST_TRIED = 256
MOST_AXES = 5
LEAST_KEPT = 0.9
MASKED = 1e4


def fingerprint(choice: Choice) -> Tensor | None:
    scores = choice.scores().get(SCORES)
    if scores is None:
        return None
    values = widened(sample_of(scores.values, FINGERPRINT)).float().cpu()
    return values.nan_to_num(0).clamp(-MASKED, MASKED)


class Hints:
    def __init__(self, hints: Iterable[Hint], coarse: float) -> None:
        """`coarse` is a share of the scores that rounding never moves them by."""
        self.coarse = coarse
        self.scored: dict[tuple[int, ...], list[Hint]] = defaultdict(list)
        self.bare: dict[int, list[Tensor]] = defaultdict(list)
        self.drawn_from: dict[int, list[Tensor]] = defaultdict(list)
        for hint in hints:
            if hint.drawn_from:
                self.drawn_from[hint.chosen.numel()].append(hint.chosen)
            elif hint.scores is None:
                self.bare[hint.chosen.numel()].append(hint.chosen)
            else:
                self.scored[hint.shape].append(hint)
        self.prints = {
            shape: torch.stack([each.scores for each in alike if each.scores is not None])
            for shape, alike in self.scored.items()
        }

    def chosen_for(self, choice: Choice) -> Tensor | None:
        if (own := fingerprint(choice)) is None:
            return None
        sizes = widened(sample_of(choice.scores()[SCORES].sizes)).abs()
        typical = float(sizes.masked_fill(~(sizes < MASKED**2), 0).square().mean().sqrt())

        def tolerance(size: Tensor) -> Tensor:
            return self.coarse * (typical + size.nan_to_num(0, 0, 0))

        def fit(hint: Tensor) -> Fit | None:
            if not choice.accepts(hint := hint.to(choice.chosen.device)):
                return None
            found = choice.fit(hint, tolerance)
            return found if found.kept >= LEAST_KEPT else None

        base, is_drawn_from = None, isinstance(choice, Parameters) and choice.chosen.numel() in self.drawn_from
        for hint in [] if is_drawn_from else self._with_scores_like(own, choice.shape, typical):
            if base := fit(hint.chosen):
                if hint.exact:
                    return base.chosen
                break
        fits = [found for each in itertools.islice(_shaped_for(choice, self.bare), MOST_TRIED) if (found := fit(each))]
        if is_drawn_from:
            whole = [each.to(choice.chosen) for each in _shaped_for(choice, self.drawn_from)]
            fits = [choice.fit(each, tolerance)._replace(chosen=each) for each in whole] + fits
        if base is None:
            return min(fits, key=lambda each: each.regret).chosen if fits else None
        # What was worked out can miss a flip that the candidate's real tensor shows.
        worked_out = base.chosen

        def apart(chosen: Tensor) -> float:
            return float(differing(chosen, worked_out).sum()) if chosen.shape == worked_out.shape else torch.inf

        nearest = min((each.chosen for each in fits), key=apart, default=worked_out)
        return nearest if apart(nearest) <= max(apart(choice.chosen), worked_out.numel() / 1000) else worked_out

    def _with_scores_like(self, own: Tensor, shape: tuple[int, ...], typical: float) -> list[Hint]:
        """The nearest first. Several choices may share their scores, such as a sort and a threshold."""
        if shape not in self.prints:
            return []
        distances = (self.prints[shape] - own).square().mean(1).sqrt()
        near = distances <= min(self.coarse * typical, 2 * float(distances.min()))
        return [self.scored[shape][index] for index in distances.argsort(stable=True).tolist() if near[index]]


def _shaped_for(choice: Choice, by_size: Mapping[int, list[Tensor]]) -> Iterator[Tensor]:
    """A result may have been reshaped or had its axes swapped on its way out."""
    shape = choice.chosen.shape
    if isinstance(choice, Suppression):
        yield from (each for alike in by_size.values() for each in alike if choice.accepts(each))
        return
    for hint in by_size.get(shape.numel(), ()):
        yield hint.reshape(shape)
        bare, wanted = hint.squeeze(), [size for size in shape if size != 1]
        orders = itertools.permutations(range(bare.ndim)) if bare.ndim <= MOST_AXES else iter(())
        for order in itertools.islice(orders, 1, None):
            if [bare.shape[axis] for axis in order] == wanted:
                yield bare.permute(order).reshape(shape)
