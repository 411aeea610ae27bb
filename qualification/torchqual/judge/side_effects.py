"""What a call does besides returning: to its arguments, to the model, and to earlier outputs."""

from collections.abc import Iterator

from torchqual._util.tree import Flat, has_storage
from torchqual.comparison import Bounds
from torchqual.comparison.precision import FLOAT8
from torchqual.findings import Caveat, CaveatKind, CheckId, Finding, Kind, Note, Phase, Remark, check
from torchqual.judge.sides import Sides, finding_in, listed, mismatch_finding, typical_size
from torchqual.judge.updates import wrong_updates
from torchqual.record.recording import CallRecord

ID = CheckId.SIDE_EFFECTS
ADMIT_NON_FINITE = Bounds(finite=False)


@check(ID, Phase.BUILD)
def side_effects(sides: Sides) -> Iterator[Remark]:
    """Arguments and weights end as eager leaves them, nothing new is aliased, and earlier outputs survive."""
    for ours, theirs in sides.pairs():
        yield from _arguments(sides, ours, theirs)
        yield from _state(sides, ours, theirs)
        yield from _aliases(ours, theirs)
    yield from wrong_updates(sides)
    yield from _overwritten(sides)
    yield from _attributes(sides)
    yield from _state_dict(sides)


def _arguments(sides: Sides, ours: CallRecord, theirs: CallRecord) -> Iterator[Finding]:
    for path in sorted(ours.written.keys() ^ theirs.written.keys()):
        yield finding_in(ours, ID, Kind.MUTATION, path, _only_one("wrote to it", by_candidate=path in ours.written))
    if both := [path for path in theirs.written if path in ours.written]:
        found = sides.compare(ID, ours, lambda call: Flat({p: call.written.get(p) for p in both}), ADMIT_NON_FINITE)
        yield from (mismatch_finding(ID, ours, each, Kind.MUTATION) for each in found.mismatches)


def _state(sides: Sides, ours: CallRecord, theirs: CallRecord) -> Iterator[Remark]:
    candidate, eager = sides.candidate, sides.reference.eager
    start = candidate.initial | eager.initial
    names = [name for name in theirs.state | ours.state if name not in ours.updates | theirs.updates]
    if candidate.hides_state and (hidden := [name for name in names if name not in ours.state]):
        text = f"eager changes {listed(hidden)}, and this package does not show what it keeps"
        yield Caveat(CaveatKind.UNOBSERVED_STATE, text)
        names = [name for name in names if name in ours.state]
    # A parameter has no stored start to stand in for a side that left it alone.
    for name in [name for name in names if name not in start and (name in ours.state) != (name in theirs.state)]:
        names.remove(name)
        idle = eager if name in ours.state else candidate
        if not any(name in call.state or name in call.updates for call in idle.every):
            yield finding_in(ours, ID, Kind.STATE, name, _only_one("changed it", by_candidate=name in ours.state))
    if names:
        # Where a gradient is only rounding, Adam makes a whole step of it. What has seen such steps is judged coarsely.
        stepped = any(call.updates for call in eager.calls) and (ours.number, ours.repeat) != (1, 0)

        def state(call: CallRecord) -> Flat:
            return Flat({name: call.state.get(name, start.get(name)) for name in names})

        # A running mean is zero but for rounding where only a linear layer lies between two norms.
        scale = typical_size(each for each in state(theirs).tensors().values() if has_storage(each))
        found = sides.compare(ID, ours, state, ADMIT_NON_FINITE, scale, FLOAT8 if stepped else None)
        yield from (mismatch_finding(ID, ours, each, Kind.STATE) for each in found.mismatches)


def _aliases(ours: CallRecord, theirs: CallRecord) -> Iterator[Remark]:
    for path, shared in ours.aliases.items():
        expected = theirs.aliases.get(path, [])
        # A wrapper renames weights, and a lossy step or a layout change replaces them.
        if extra := [alias for alias in shared if alias not in expected and not (alias.is_weight and expected)]:
            yield finding_in(ours, ID, Kind.ALIASING, path, f"shares memory with {extra[0].name}, and eager's does not")
        elif expected and not shared:
            yield Note(f"{path}: is a copy, where eager's shares memory with {expected[0].name}")


def _overwritten(sides: Sides) -> Iterator[Remark]:
    in_eager = {path for call in sides.reference.eager.every for path in call.overwritten}
    for ours in sides.candidate.every:
        for path in ours.overwritten:
            if sides.reuses_outputs:
                yield Note(f"{path}: is overwritten by later calls, as the variant declares")
            elif path not in in_eager:
                text = "is overwritten by a later call; copy it, or declare Variant(..., reuses_outputs=True)"
                yield finding_in(ours, ID, Kind.ALIASING, path, text)


def _attributes(sides: Sides) -> Iterator[Caveat]:
    lost = []
    for name, theirs in sides.reference.eager.attributes.items():
        ours = sides.candidate.attributes.get(name)
        if theirs.changes and (not ours or ours.summary != theirs.summary or (theirs.changes > 1 and not ours.changes)):
            lost.append(name)
    if lost and not sides.candidate.error:
        text = f"eager's calls change the attribute {listed(lost)}, and the candidate's do not leave it the same"
        yield Caveat(CaveatKind.PYTHON_STATE_LOST, text)


def _state_dict(sides: Sides) -> Iterator[Caveat]:
    ours, theirs = sides.candidate.state_dict_keys, sides.reference.eager.state_dict_keys
    if ours is None or theirs is None:
        return
    lost, new = sorted(set(theirs) - set(ours)), sorted(set(ours) - set(theirs))
    if lost or new:
        changes = [f"{verb} {listed(keys, 1)}" for verb, keys in (("lacks", lost), ("adds", new)) if keys]
        text = f"the stand-in's state dict {' and '.join(changes)}, so checkpoints will not load across"
        yield Caveat(CaveatKind.STATE_DICT_CHANGED, text)


def _only_one(did: str, *, by_candidate: bool) -> str:
    return f"the candidate {did}, and eager did not" if by_candidate else f"eager {did}, and the candidate did not"
