"""The metrics that most reviewers ask for."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from torchqual._util.errors import DeclarationError
from torchqual.comparison.measure import MASK_VALUE
from torchqual.comparison.metrics.metric import Metric, is_number
from torchqual.comparison.metrics.scoring import IncomparableError

BLOCK = 2**22
"""Elements at a time, since a language model's logits are too many to hold in fp64."""
Output = str | int | None
OfScores = Literal["mean", "worst"]


def agreement(
    *, at_least: float | None = None, output: Output = None, dim: int = -1, name: str = "agreement"
) -> Metric:
    """The share of decisions that are eager's: the argmax along `dim` of scores, or else each label or text itself."""
    _require_range(name, "at_least", at_least, 0, 1, "a share above 0 and up to 1, such as 0.99")
    return Metric(name, functools.partial(_agreement, _axis(name, dim)), at_least=at_least, output=output)


def cosine(
    *,
    at_least: float | None = None,
    output: Output = None,
    dim: int = -1,
    combine: OfScores = "mean",
    name: str = "cosine",
) -> Metric:
    """The cosine similarity of each vector along `dim` to eager's."""
    _require_range(name, "at_least", at_least, -1, 1, "a cosine above -1 and up to 1, such as 0.999")
    function = functools.partial(_by_rows, _cosine, _axis(name, dim))
    return Metric(name, function, at_least=at_least, output=output, combine=_of_scores(name, combine))


def kl(
    *, at_most: float | None = None, output: Output = None, dim: int = -1, combine: OfScores = "mean", name: str = "kl"
) -> Metric:
    """KL(eager ‖ candidate) in nats, of each distribution along `dim`. It takes logits or probabilities."""
    _require_range(name, "at_most", at_most, 0, math.inf, "a positive number of nats, such as 0.001")
    function = functools.partial(_kl, _axis(name, dim))
    return Metric(name, function, at_most=at_most, output=output, combine=_of_scores(name, combine))


def psnr(
    *, at_least: float | None = None, output: Output = None, data_range: float | None = None, name: str = "psnr"
) -> Metric:
    """The peak signal-to-noise ratio in dB, over all elements. `data_range` is by default that of eager's values."""
    _require_range(name, "at_least", at_least, 0, math.inf, "a positive number of decibels, such as 40")
    _require_range(name, "data_range", data_range, 0, math.inf, "a positive number, such as 255")
    return Metric(name, functools.partial(_psnr, data_range), at_least=at_least, output=output, combine="pooled")


def _require_range(name: str, argument: str, value: Any, above: float, most: float, wanted: str) -> None:
    if value is not None and not (is_number(value) and above < value <= most):
        raise DeclarationError(f"{name}: {argument} is {value!r}; give {wanted}")


def _axis(name: str, dim: object) -> int:
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise DeclarationError(f"{name}: dim is {dim!r}; give the number of an axis")
    return dim


def _of_scores(name: str, combine: OfScores) -> OfScores:
    if combine not in ("mean", "worst"):
        raise DeclarationError(f'{name}: combine is {combine!r}; give "mean" or "worst"')
    return combine


def _agreement(dim: int, candidate: Any, eager: Any) -> Tensor | bool:
    if isinstance(eager, str):
        return candidate == eager
    if eager.is_floating_point():
        return _by_rows(_same_choice, dim, candidate, eager)
    _require_alike(candidate, eager)
    return candidate == eager


def _same_choice(candidate: Tensor, eager: Tensor) -> Tensor:
    return (candidate.argmax(-1) == eager.argmax(-1)) & (candidate.isnan() == eager.isnan()).all(-1)


def _cosine(candidate: Tensor, eager: Tensor) -> Tensor:
    same, masks = (candidate == eager).all(-1), _masks(candidate, eager)
    candidate, eager = candidate.masked_fill(masks, 0), eager.masked_fill(masks, 0)
    lengths = candidate.norm(dim=-1) * eager.norm(dim=-1)
    return ((candidate * eager).sum(-1) / lengths).clamp(-1, 1).masked_fill(lengths == 0, 0).masked_fill(same, 1)


def _kl(dim: int, candidate: Any, eager: Any) -> Tensor:
    # A softmax of probabilities is nearly flat, and would make any candidate look close.
    given_as_probabilities = bool(_by_rows(_sums_to_one, dim, eager, eager).all())

    def divergence(*sides: Tensor) -> Tensor:
        # A probability that has underflowed in the narrower dtype is not an impossible event.
        logits = [each.clamp_min(_least(candidate)).log() if given_as_probabilities else each for each in sides]
        ours, theirs = (each.log_softmax(-1) for each in logits)
        terms = (theirs.exp() * (theirs - ours)).masked_fill(theirs == -math.inf, 0)
        return terms.sum(-1).clamp_min(0).masked_fill((sides[0] == sides[1]).all(-1), 0)

    return _by_rows(divergence, dim, candidate, eager)


def _least(tensor: Tensor) -> float:
    facts = torch.finfo(tensor.dtype)
    return facts.smallest_normal * facts.eps


def _sums_to_one(rows: Tensor, _: Tensor) -> Tensor:
    return (rows >= 0).all(-1) & ((rows.sum(-1) - 1).abs() < 0.02)


def _psnr(data_range: float | None, candidates: list[Any], eagers: list[Any]) -> float:
    squares, count, least, greatest = 0.0, 0, math.inf, -math.inf
    for candidate, eager in zip(candidates, eagers, strict=True):
        _require_alike(candidate, eager)
        for ours, theirs in _blocks(candidate.reshape(-1, 1), eager.reshape(-1, 1)):
            kept = ~_masks(ours, theirs)
            if len(values := theirs[kept]):
                squares, count = squares + float((ours[kept] - values).square().sum()), count + len(values)
                least, greatest = min(least, float(values.min())), max(greatest, float(values.max()))
    if not count:
        raise DeclarationError("the output holds no finite number on any call")
    if not (peak := data_range or greatest - least):
        raise DeclarationError("eager's output holds one value throughout, so it has no range; give `data_range`")
    return 20 * math.log10(peak) - 10 * math.log10(squares / count) if squares else math.inf


def _masks(candidate: Tensor, eager: Tensor) -> Tensor:
    """Where both sides write "masked out", which would outweigh every real value."""
    return ((candidate <= MASK_VALUE) & (eager <= MASK_VALUE) & torch.isclose(candidate, eager, rtol=2**-7)) | (
        (candidate == eager) & eager.isinf()
    )


def _by_rows(function: Callable[[Tensor, Tensor], Tensor], dim: int, candidate: Any, eager: Any) -> Tensor:
    _require_alike(candidate, eager)
    shape = list(eager.shape)
    if not (eager.is_floating_point() and candidate.is_floating_point()):
        raise DeclarationError(f"it needs floating-point values, and the output is {eager.dtype}")
    if not -eager.ndim <= dim < eager.ndim:
        raise DeclarationError(f"an output of shape {shape} has no axis {dim}; set `dim`")
    if not eager.numel():
        return torch.empty(0)
    if shape[dim] == 1:
        raise DeclarationError(f"axis {dim} of an output of shape {shape} has one entry, so any would pass; set `dim`")
    rows = (each.movedim(dim, -1).reshape(-1, shape[dim]) for each in (candidate, eager))
    return torch.cat([function(*block) for block in _blocks(*rows)])


def _blocks(candidate: Tensor, eager: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    step = max(BLOCK // eager.shape[1], 1)
    for ours, theirs in zip(candidate.split(step), eager.split(step), strict=True):
        yield ours.double(), theirs.double()


def _require_alike(candidate: Any, eager: Any) -> None:
    if not isinstance(eager, Tensor) or eager.is_complex():
        raise DeclarationError("it needs real numbers; write a Metric of your own for this output")
    if candidate.shape != eager.shape:
        raise IncomparableError(f"the shape is {list(candidate.shape)}, but eager gives {list(eager.shape)}")
