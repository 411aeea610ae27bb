"""The gradients of parameters and inputs."""

from collections.abc import Iterator

from torchqual._util.tree import Flat
from torchqual.comparison import Bounds
from torchqual.comparison.precision import for_flipped_ties, for_long_sums
from torchqual.findings import Basis, Caveat, CaveatKind, CheckId, Finding, Kind, Phase, Remark, Status, check
from torchqual.judge.sides import Sides, finding_in, listed, mismatch_finding, typical_size
from torchqual.record.recording import CallRecord, gradient_path

ID = CheckId.GRADIENTS


@check(ID, Phase.BUILD, applies=lambda declared: declared.declaration.gradients)
def gradients(sides: Sides) -> Iterator[Remark]:
    """The gradients of inputs and parameters are within a small multiple of eager's rounding noise."""
    calls = sides.reference.eager.every
    if not any(call.gradients for call in calls):
        text = "eager leaves no gradient; let `run` return results that require grad, or call `backward` itself"
        yield Finding(ID, Kind.NOTHING_COMPARED, text, status=Status.INCOMPLETE)
    if sides.reference.unrepeatable:
        yield Finding(ID, Kind.UNREPEATABLE, sides.reference.unrepeatable, status=Status.INCOMPLETE)
    for ours, theirs in sides.pairs():
        if ours.gradients or theirs.gradients:
            yield from _presence(ours, theirs)
            yield from _values(sides, ours, theirs)
    paths = dict.fromkeys(path for call in calls for path in call.gradients)
    idle = [path for path in paths if not any(path in call.gradients and call.gradients[path].any() for call in calls)]
    if idle:
        yield Caveat(CaveatKind.ZERO_GRADIENT, f"{listed(idle)}: zero on every call, so a wrong scale would not show")
    measured = [each for each in sides.measured if each.check is ID]
    coarse = [each for each in measured if any(limit.basis is Basis.DIRECT for limit in each.output.limits)]
    if coarse and sides.reference.golden:
        paths, ceiling = dict.fromkeys(each.output.path for each in coarse), sides.reference.precision.ceiling
        text = (
            f"{listed(paths, 1)}: first in call {coarse[0].call}, eager's own is over {ceiling:.1%} from golden's, "
            "so coarser limits apply; in training, fewer or smaller steps keep the two closer"
        )
        yield Caveat(CaveatKind.NOISY_GRADIENT, text)


def _presence(ours: CallRecord, theirs: CallRecord) -> Iterator[Finding]:
    """An optimiser skips a parameter without a gradient, but decays one whose gradient is zeros."""
    for name in sorted(ours.trained ^ theirs.trained):
        path = gradient_path(name)
        if not (ours.gradients | theirs.gradients)[path].any():
            found = "zeros, where eager gives None" if name in ours.trained else "None, where eager gives zeros"
            text = f"{found}; weight decay and momentum act on one and not on the other"
            yield finding_in(ours, ID, Kind.STRUCTURE, path, text)


def _values(sides: Sides, ours: CallRecord, theirs: CallRecord) -> Iterator[Finding]:
    zeros = {path: value.new_zeros(()).expand_as(value) for path, value in (ours.gradients | theirs.gradients).items()}
    precision = for_long_sums(sides.reference.precision)
    comparison = sides.compare(
        ID,
        ours,
        lambda call: Flat(zeros | call.gradients),
        Bounds(finite=sides.bounds.finite if sides.bounds else True),
        scale=typical_size(theirs.gradients.values()),
        precision=for_flipped_ties(precision) if sides.gradient_ties else precision,
    )
    return (mismatch_finding(ID, ours, each, Kind.GRADIENT) for each in comparison.mismatches)
