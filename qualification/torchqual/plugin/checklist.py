"""Every built-in check, in the order of the report. Two of them review the others, in pytest's own process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torchqual import judge
from torchqual.findings import Check, CheckId, Finding, Kind, Phase, Remark, Status, check
from torchqual.judge.kernels import kernels
from torchqual.judge.lossy import lossy_budget
from torchqual.judge.metrics import metrics
from torchqual.report.measured import Change, Measured
from torchqual.report.model import Result
from torchqual.trial import speed
from torchqual.trial.rejections import rejected
from torchqual.trial.restart import carried_cache, restart
from torchqual.trial.snapshots.check import snapshot
from torchqual.trial.sweeps.sweep import sweep


@dataclass
class Review:
    result: Result
    """As far as it is known."""
    stopped: list[Finding]
    """What all its phases found."""


@check(CheckId.KNOWN_FAILURE, Phase.REVIEW, applies=lambda declared: declared.variant.known_failure)
def known_failure(review: Review) -> Iterator[Remark]:
    """The declared known failure still fails."""
    if not review.stopped:
        text = f"it passes now; remove known_failure={review.result.known_failure!r}"
        yield Finding(CheckId.KNOWN_FAILURE, Kind.KNOWN_FAILURE, text)
    elif not any(finding.failed for finding in review.stopped):
        text = f"nothing failed, but nothing was proved either: {review.stopped[0]}"
        yield Finding(CheckId.KNOWN_FAILURE, Kind.KNOWN_FAILURE, text, status=Status.INCOMPLETE)


@check(CheckId.BASELINE, Phase.REVIEW, applies=lambda declared: declared.has_baseline)
def baseline(review: Review) -> Iterator[Remark]:
    """Nothing has vanished, loosened, narrowed, crept up or slowed down since the baseline."""
    changes: list[Change] = review.result.changes or []
    return (Finding(CheckId.BASELINE, Kind.BASELINE, change.text) for change in changes if change.regression)


CHECKLIST: tuple[Check[Any], ...] = (
    *judge.CHECKS,
    kernels,
    lossy_budget,
    metrics,
    sweep,
    snapshot,
    rejected,
    speed.cold_start,
    restart,
    carried_cache,
    speed.warm_start_budget,
    speed.eager_latency,
    speed.compiled_latency,
    speed.speedup_budget,
    known_failure,
    baseline,
)

TIMES: dict[CheckId, Callable[[Measured], list[float] | None]] = {
    CheckId.COLD_START: lambda measured: [measured.build.seconds] if measured.build else None,
    CheckId.RESTART: lambda measured: [measured.startup.warm_s] if measured.startup else None,
    CheckId.EAGER_LATENCY: lambda measured: measured.latency.eager.samples_s if measured.latency else None,
    CheckId.COMPILED_LATENCY: lambda measured: measured.latency.compiled.samples_s if measured.latency else None,
}
"""The seconds that a check hands to pytest-benchmark."""
