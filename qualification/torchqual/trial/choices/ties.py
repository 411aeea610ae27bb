"""The verdict on a candidate that may only have broken some ties the other way."""

from collections.abc import Callable
from dataclasses import replace

import torch

from torchqual._util.ranks import on_any_rank
from torchqual.findings import Basis, Caveat, CaveatKind, CheckId, Kind, Note
from torchqual.judge import Judgement, Sides, judge
from torchqual.judge.sides import listed
from torchqual.record.observe import ModelError
from torchqual.record.reference import Reference
from torchqual.report.measured import Ties, TieSite
from torchqual.trial.choices.following import Followed, Lead, as_declared

Settle = Callable[[Judgement, Sides], Judgement]
"""Takes further samples of the noise where they could help."""
MOST_SITES = 50
MOST_DRIFT = 4
"""Times its limit."""
UNWATCHED = "the pipeline, outside torch"


def must_follow(first: Judgement, sides: Sides, stepwise: bool) -> bool:
    """Where a mismatch may be a tie, and where the target draws: a few equal samples say little about their source."""
    reference = sides.reference
    if sides.candidate.error or reference.unrepeatable:
        return False
    in_doubt = any(
        each.numeric or each.kind in (Kind.SHAPE, Kind.STRUCTURE, Kind.MUTATION, Kind.NON_FINITE)
        for each in first.findings
    )
    if any(each.site.of_parameters for each in reference.sites):
        in_doubt |= sides.counts is None
    return in_doubt and (stepwise or any(site.in_doubt for site in reference.sites))


def judge_following(
    first: Judgement,
    sides: Sides,
    lead: Lead,
    follow: Callable[[Lead], Followed],
    settled: Settle,
) -> Judgement:
    """`first` was against eager's own choices."""

    def judged(lead: Lead) -> Judgement | None:
        try:
            followed = follow(lead)
        except (ModelError, torch.OutOfMemoryError) as error:
            first.add([Note(f"eager could not follow the candidate's choices, since it raised {error}")])
            return None
        if sides.reference.golden and not followed.reference.golden:
            first.add([Note(f"eager could not follow the candidate's choices: {followed.reference.why_no_golden}")])
            return None
        following = replace(sides, reference=as_declared(sides.reference, followed.reference), flips=lead.free)
        judgement = judge(following)
        judgement.ties = ties_of(followed.reference, followed.unwatched)
        return settled(judgement, following)

    if (second := judged(lead)) is None:
        return settled(first, sides)
    assert second.reference
    if on_any_rank(drifted := _only_later_steps_drifted(second, sides)):
        alone = judged(replace(lead, step_by_step=True))
        if alone and not alone.failures and drifted:
            alone.ties = second.ties
            alone.add(
                [Note("the pipeline amplifies rounding, so each step was judged on the candidate's own arguments")]
            )
            return alone
    unseen = [
        each.site for each in second.reference.sites if each.in_target and not each.led and each.site in lead.sites
    ]
    if lead.from_kernels:  # which show every choice, but not what eager code between them draws from
        unseen = [site for site in unseen if site.of_parameters]
    if not on_any_rank(second.failures and unseen):
        if hidden := [site for site in unseen if site.of_parameters and sides.counts is None]:
            text = f"this runtime does not show what {listed(map(str, hidden), 1)} draws from"
            second.add([Caveat(CaveatKind.CHOICES_UNSEEN, f"{text}, so only its samples were compared")])
        return second
    # Its flips cannot be told from faults, so they are allowed as far as golden's own go.
    free = judged(replace(lead, free=True))
    if free is None or free.failures:
        return second
    where = listed(dict.fromkeys(map(str, unseen)), 1)
    text = f"this runtime does not show the choices of {where}, so flipped ties count as noise"
    free.add([Caveat(CaveatKind.CHOICES_UNSEEN, f"{text}, in which a fault could hide")])
    return free


def judge_unwatched(found: Judgement, sides: Sides, settled: Settle) -> Judgement:
    """Golden makes every choice of eager's that is watched. If its integers still differ, some other operator chose."""
    outputs = [each.output for each in found.measured if each.check is CheckId.ERROR]
    paths = [each.path for each in outputs for limit in each.limits if limit.basis is Basis.EXACT and not limit.held]
    others = [each for each in found.failures if each.kind is not Kind.VALUES or each.path not in paths]
    if not on_any_rank(found.failures) or on_any_rank(others):
        return found
    lenient = replace(sides, reference=found.reference or sides.reference, flips=True)
    again = judge(lenient)
    again.ties = found.ties
    if on_any_rank(any(each.path in paths for each in again.failures)):
        return found
    if on_any_rank((again := settled(again, lenient)).failures):
        return found
    if paths:
        which = listed(dict.fromkeys(paths), 1)
        text = f"{which}: chosen by an operator that is not watched, so flipped ties count as noise"
        again.add([Caveat(CaveatKind.CHOICES_UNSEEN, f"{text}, in which a fault could hide")])
    return again


def _only_later_steps_drifted(judgement: Judgement, sides: Sides) -> bool:
    """A sampler amplifies a few directions of the error, so samples of the noise say little of how far it goes."""
    for finding in judgement.failures:
        call = sides.candidate.find(finding.call or 1, finding.repeat)
        if finding.kind is not Kind.VALUES or finding.check is not CheckId.ERROR:
            return False
        if call is None or len(call.steps or ()) < 2 or finding.path in call.outputs:
            return False
    used = (each.output.nearest.used for each in judgement.measured if each.output.nearest)
    return bool(judgement.failures) and max(used, default=0.0) < MOST_DRIFT


def ties_of(reference: Reference, unwatched: int = 0) -> Ties | None:
    sites = [
        TieSite(
            operator=each.site.operator,
            file=each.site.file,
            line=each.site.line,
            choices=each.choices,
            admitted=max(each.flipped - (each.wrong.places if each.wrong else 0), 0),
            shares=each.shares,
        )
        for each in reference.sites
        if each.in_doubt and not each.site.of_parameters
    ]
    if unwatched:
        sites.append(
            TieSite(operator=UNWATCHED, file=None, line=None, choices=unwatched, admitted=unwatched, shares=[])
        )
    sites.sort(key=lambda each: -each.admitted)
    return Ties(admitted=sum(each.admitted for each in sites), sites=sites[:MOST_SITES]) if sites else None
