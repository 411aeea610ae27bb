"""Today's results against a snapshot. A new torch, driver or GPU can move eager and compiled code alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from torchqual._util.tree import Flat
from torchqual.comparison import Bounds, compare
from torchqual.comparison.precision import for_flipped_ties, for_long_sums
from torchqual.declare.variant import Store
from torchqual.findings import Caveat, CaveatKind, CheckId, Finding, Kind, Note, Phase, Remark, Status, check
from torchqual.judge.sides import listed
from torchqual.record.choices.steps import course_of
from torchqual.record.choices.trace import Hint
from torchqual.record.recording import CallRecord
from torchqual.record.reference import Reference
from torchqual.report.measured import SnapshotUse
from torchqual.trial.choices import kinks
from torchqual.trial.choices.following import Lead
from torchqual.trial.choices.reading import COARSE
from torchqual.trial.snapshots.format import Arrays, Call, Description, SnapshotError, read_snapshot
from torchqual.trial.snapshots.taking import (
    DIGITS,
    all_of,
    chooses,
    digest,
    leaves_of,
    means,
    real,
    sample,
    take_snapshot,
)
from torchqual.trial.trial import Trial

ID = CheckId.SNAPSHOT
NOISY = (CaveatKind.NOISY_GRADIENT, CaveatKind.GRADIENT_TIES)
AGAIN = "take a new one with --qualify-snapshot-update"


@dataclass
class Snapshotting:
    trial: Trial
    path: Path
    update: bool
    figures: SnapshotUse | None = None
    used: float = 0.0
    tensors: int = 0
    ties: Sequence[Reference] = ()
    """Today's samples of what the ties in derivatives can do."""


@check(ID, Phase.BUILD, applies=lambda declared: declared.has_snapshot)
def snapshot(job: Snapshotting) -> Iterator[Remark]:
    """The results are within the rounding noise of those that an earlier run kept."""
    trial, path = job.trial, job.path
    if job.update:
        take_snapshot(trial, taken := trial.setup.store / "snapshot.npz")
        Store(trial.setup.store).ship_after_pass(taken, path)
        return
    if not path.is_file():
        yield _incomplete(f"there is no snapshot at {path}; take one with --qualify-snapshot-update")
        return
    try:
        stored, arrays = read_snapshot(path)
        findings = list(_differences(job, stored, arrays))
    except SnapshotError as error:
        yield _incomplete(f"{path} cannot be read: {error}; {AGAIN}")
        return
    if findings and (caveat := _explained_by_ties(job, stored, arrays, findings)):
        findings = []
        yield caveat
    job.figures = SnapshotUse(torch=stored.torch, device=stored.device, tensors=job.tensors, used=job.used)
    if not (changed := _what_changed(trial, stored)):
        origin = f"against the snapshot from torch {stored.torch} on {stored.device}"
        yield from (replace(each, text=f"{each.text}, {origin}") for each in findings)
    elif findings:
        yield _incomplete(f"{changed} changed since the snapshot, so its results do not apply; {AGAIN}")
    else:  # as a table does that another torch computes to other last bits
        yield Note(f"{changed} changed since the snapshot, but the results still match it")


def _incomplete(text: str, call: int | None = None) -> Finding:
    return Finding(ID, Kind.SNAPSHOT, text, status=Status.INCOMPLETE, call=call)


def _explained_by_ties(job: Snapshotting, stored: Description, arrays: Arrays, found: list[Finding]) -> Caveat | None:
    """Whether the differences are within what flipped ties in derivatives do. If so, `job` gets those figures."""
    setup, started = job.trial.setup, job.trial.started
    gradients = {path for call in started.recording.calls for path in call.gradients}
    paths = list(dict.fromkeys(each.path for each in found if each.path and each.path in gradients))
    is_noisy = any(each.kind in NOISY for each in job.trial.judgement.caveats)
    may_flip = setup.reference.golden and (is_noisy or kinks.has_rare_flips(setup.reference))
    if not (paths and may_flip and all(each.numeric for each in found)):
        return None
    ties = setup.eager.noise(started.calls[: len(stored.calls)], setup.subject.route, [], frozenset(paths), ties=True)
    again = replace(job, used=0.0, tensors=0, ties=ties)
    if not kinks.shows_flips(ties, paths) or any(_differences(again, stored, arrays)):
        return None
    job.used = again.used
    return kinks.ties_caveat(paths)


def _what_changed(trial: Trial, stored: Description) -> str:
    identity = trial.setup.exact.identity
    today = {name: value[:DIGITS] for name, value in trial.started.weights.items()}
    weights = [name for name in today | stored.weights if today.get(name) != stored.weights.get(name)]
    changes = ["the inputs"] if identity.inputs != stored.inputs else []
    if weights:
        changes.append(f"the weights {listed(weights)}")
    return " and ".join(changes)


def _differences(job: Snapshotting, stored: Description, arrays: Arrays) -> Iterator[Finding]:
    setup, started = job.trial.setup, job.trial.started
    today = started.recording.calls
    if len(today) < len(stored.calls):
        yield _incomplete(f"the snapshot has {len(stored.calls)} calls, and this run {len(today)}")
        return
    if chooses(setup.reference):
        # Eager is led to the stored choices and takes the candidate's place. The other checks tie the two together.
        hints = {
            (number, 0): [Hint(arrays[each.chosen], arrays[each.scores], each.shape) for each in call.choices]
            for number, call in enumerate(stored.calls, 1)
        }
        sites = frozenset(each.site for each in setup.reference.sites if each.in_doubt)
        lead = Lead([], hints, sites=sites, coarse=COARSE * setup.reference.precision.ceiling)
        followed = setup.eager.following(started.calls[: len(stored.calls)], setup.subject.route, lead).reference
        today = followed.eager.calls
        for site in followed.sites:
            if site.wrong:
                text = f"{site.site} chose otherwise in {site.wrong.places} places that were no ties"
                yield Finding(ID, Kind.CHOICE, text, call=site.wrong.call, numeric=True)
    for call, kept in zip(today, stored.calls, strict=False):
        yield from _in_call(job, call, kept, arrays)


def _in_call(job: Snapshotting, call: CallRecord, kept: Call, arrays: Arrays) -> Iterator[Finding]:
    leaves, reference = leaves_of(call), job.trial.setup.reference
    if digest(course_of(call.steps)) != kept.course:
        yield _incomplete("the pipeline took another course, by a choice that cannot be replayed", call.number)
        return
    values = {path: digest(leaf) for path, leaf in leaves.items() if not isinstance(leaf, Tensor)}
    tensors = {path: (tuple(each.shape), str(each.dtype)) for path, each in leaves.tensors().items() if each.numel()}
    ours, theirs = (
        values | tensors,
        kept.values | {path: (each.shape, each.dtype) for path, each in kept.tensors.items()},
    )
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            yield Finding(ID, Kind.STRUCTURE, "has another type, shape or value", call=call.number, path=path)
        elif path in tensors and (fault := _fault(job, call, path, leaves[path], kept, arrays)):
            if reference.random:
                yield _incomplete(f"{path}: {fault}; another torch or GPU may draw other random numbers", call.number)
            else:
                yield Finding(ID, Kind.VALUES, fault, call=call.number, path=path, numeric=True)


def _fault(job: Snapshotting, call: CallRecord, path: str, tensor: Tensor, kept: Call, arrays: Arrays) -> str | None:
    entry, precision = kept.tensors[path], job.trial.setup.reference.precision
    ours, is_gradient = sample(tensor, entry.count), path in call.gradients
    eager, golden = arrays[entry.eager].to(ours.dtype), None if entry.golden is None else arrays[entry.golden]
    if is_gradient:
        precision = for_flipped_ties(for_long_sums(precision)) if job.ties else for_long_sums(precision)
    draws = [(arrays[one], arrays[other]) for one, other in entry.noise]
    for each in job.ties:
        pair = [all_of(side.calls[call.number - 1]).get(path) for side in (each.eager, each.golden) if side]
        if len(alike := [sample(one, entry.count) for one in pair if isinstance(one, Tensor)]) == 2:
            draws.append((alike[0], alike[1]))
    found = compare(
        Flat({path: ours}),
        Flat({path: eager}),
        golden=Flat({path: golden}),
        bounds=Bounds(finite=False),
        precision=precision,
        draws=[(Flat({path: one.to(ours.dtype)}), Flat({path: other})) for one, other in draws],
        scale=_typical_gradient(call, kept, arrays) if is_gradient else 0.0,
        resampled=len(entry.noise) > 2,
    )
    job.tensors += 1
    job.used = max([job.used, *(each.nearest.used for each in found.outputs if each.nearest)])
    if found.mismatches:
        return found.mismatches[0].detail + ("" if entry.means is None else " of a sample")
    largest = [limit.allowed for each in found.outputs for limit in each.limits if limit.statistic == "max"]
    return None if entry.means is None else _wrong_stretch(real(tensor), arrays[entry.means], max(largest, default=0.0))


def _wrong_stretch(tensor: Tensor, stored: Tensor, allowed: float) -> str | None:
    """Between the sampled elements. A mean may be as far off as any one element."""
    if (ours := means(tensor)).shape != stored.shape:
        raise SnapshotError("its arrays do not fit their description")
    apart = (ours - stored).abs()
    if (worst := float(apart.max())) <= allowed:
        return None
    return f"the mean of stretch {int(apart.argmax()) + 1} of {len(apart)} is off by {worst:.3g}, allowed {allowed:.3g}"


def _typical_gradient(call: CallRecord, kept: Call, arrays: Arrays) -> float:
    stored = (arrays[each.eager] for path, each in kept.tensors.items() if path in call.gradients)
    sizes = [size for each in stored if (size := float(each.double().nan_to_num(0, 0, 0).square().mean().sqrt()))]
    return float(torch.tensor(sizes).median()) if sizes else 0.0
