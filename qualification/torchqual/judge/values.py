"""The values of the outputs."""

from collections.abc import Iterator

from torch import Tensor

from torchqual.findings import Basis, Caveat, CaveatKind, CheckId, Finding, Kind, Note, Phase, Remark, Status, check
from torchqual.judge.sides import Sides, listed
from torchqual.record.choices.tally import Wrong
from torchqual.record.choices.trace import Site


@check(CheckId.FINITE, Phase.BUILD)
def finite(sides: Sides) -> Iterator[Remark]:
    """Neither side gives NaN or infinity."""
    return sides.output_findings(CheckId.FINITE, (Kind.NON_FINITE, Kind.NON_FINITE_IN_BOTH))


@check(CheckId.ERROR, Phase.BUILD)
def error(sides: Sides) -> Iterator[Remark]:
    """Each output is within a small multiple of eager's own rounding noise, and within the declared bounds."""
    yield from sides.output_findings(CheckId.ERROR, (Kind.VALUES, Kind.UNSEEN))
    yield from _wrong_choices(sides)
    yield from (Note(text) for _, comparison in sides.outputs for text in comparison.notes)
    if sides.reference.unrepeatable:
        yield Finding(CheckId.ERROR, Kind.UNREPEATABLE, sides.reference.unrepeatable, status=Status.INCOMPLETE)
        return
    yield from _without_golden(sides)
    yield from _blank_outputs(sides)


def _wrong_choices(sides: Sides) -> Iterator[Remark]:
    """The reference has made the candidate's choices, so the outputs do not show them."""
    for result in sides.reference.sites:
        if wrong := result.wrong:
            text = f"{result.site} {_how_it_chose(result.site, wrong)}"
            yield Finding(CheckId.ERROR, Kind.CHOICE, text, call=wrong.call, repeat=wrong.repeat, numeric=True)
        elif result.site.of_parameters and result.flipped:
            yield Note(f"for {result.site}, eager drew from the candidate's parameters, which differ only by rounding")


def _how_it_chose(site: Site, wrong: Wrong) -> str:
    if (limit := wrong.limit) is None:
        return "chose otherwise than eager, and golden never makes that choice"
    count, gap = wrong.places, limit.statistic
    if wrong.on_a_plateau:
        return f"chose otherwise than eager in {count} places whose scores are exact, allowed {limit.allowed:.0f}"
    text = f"chose otherwise than eager in {count} places that were no ties: {gap} between the scores"
    if site.of_parameters:
        text = f"drew from {count} parameters that are off by more than rounding: {gap} to golden's"
    where = f", worst at {limit.where}" if limit.where else ""
    return f"{text} {limit.measured:.3g}, allowed {limit.allowed:.3g}{where}"


def _without_golden(sides: Sides) -> Iterator[Caveat]:
    if why := sides.reference.why_no_golden:
        yield Caveat(CaveatKind.NO_GOLDEN, f"{why}; so eager's rounding noise is unknown, and coarser limits apply")
        return
    outputs = [output for _, comparison in sides.outputs for output in comparison.outputs if output.limits]
    coarse = [each.path for each in outputs if not {limit.basis for limit in each.limits} & {Basis.RULE, Basis.EXACT}]
    if coarse:
        text = f"golden does not show eager's rounding noise for {listed(dict.fromkeys(coarse))}"
        yield Caveat(CaveatKind.NO_GOLDEN, f"{text}, so coarser limits apply; the notes say why")


def _blank_outputs(sides: Sides) -> Iterator[Remark]:
    """An output that never holds a finite number would match any fault."""
    calls = sides.reference.eager.calls
    by_path: dict[str, list[Tensor]] = {}
    for call in calls:
        for path, tensor in call.outputs.tensors().items():
            by_path.setdefault(path, []).append(tensor)
    blank = [path for path, tensors in by_path.items() if not any(map(_holds_a_number, tensors))]
    if by_path:
        has_values = len(blank) < len(by_path)
    else:
        has_values = any(isinstance(leaf, int | str | bytes) for call in calls for leaf in call.outputs.values())
    effects = [part.tensors() for call in calls for part in (call.written, call.gradients, call.state)]
    if not has_values and not any(_holds_a_number(tensor) for part in effects for tensor in part.values()):
        text = "no call returns anything to compare; return the result from `run`"
        if blank:
            text = "every output is empty or not finite on every call; add an input that gives results"
        yield Finding(CheckId.ERROR, Kind.NOTHING_COMPARED, text, status=Status.INCOMPLETE)
    elif not has_values and not blank and not any(call.gradients or call.written for call in calls):
        yield Caveat(CaveatKind.BLANK_OUTPUT, "no call returns anything, so only the model's state was compared")
    elif blank:
        text = f"{listed(blank)}: empty or not finite on every call, so no value of it was compared"
        yield Caveat(CaveatKind.BLANK_OUTPUT, text)
    elif (
        by_path
        and not any(effects)
        and not any(call.steps for call in calls)
        and all(map(_is_constant, by_path.values()))
    ):
        yield Caveat(CaveatKind.BLANK_OUTPUT, "each output holds one value throughout, so it can hardly show a fault")


def _holds_a_number(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return tensor.numel() > 0
    values = tensor.float() if tensor.itemsize == 1 else tensor
    return values.numel() > 0 and bool(values[(0,) * values.ndim].isfinite() or values.isfinite().any())


def _is_constant(tensors: list[Tensor]) -> bool:
    filled = [tensor for tensor in tensors if tensor.numel()]
    first = filled[0][(0,) * filled[0].ndim].item()
    return max(tensor.numel() for tensor in filled) > 1 and not any(tensor.ne(first).any() for tensor in filled)
