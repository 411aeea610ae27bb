"""Task metrics, against the eager model without any lossy step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torchqual._util.errors import DeclarationError
from torchqual.comparison.metrics import IncomparableError, Metric, score
from torchqual.findings import CheckId, Finding, Kind, Phase, Remark, Status, check
from torchqual.record.recording import Recording
from torchqual.report.measured import MetricValue
from torchqual.report.text import metric_limit, metric_number


@dataclass
class Scoring:
    metrics: Sequence[Metric]
    candidate: Recording
    exact: Recording
    values: list[MetricValue] = field(default_factory=list, init=False)

    def findings(self, check: CheckId) -> Iterator[Finding]:
        for metric in self.metrics:
            try:
                yield from self._judge(check, metric)
            except IncomparableError as error:
                yield Finding(check, Kind.STRUCTURE, f"{metric.label} cannot be computed: {error}")
            except DeclarationError as error:
                yield Finding(check, Kind.DECLARATION, str(error), status=Status.INCOMPLETE)

    def _judge(self, check: CheckId, metric: Metric) -> Iterator[Finding]:
        ours, theirs = ([call.outputs for call in side.calls] for side in (self.candidate, self.exact))
        found = score(metric, ours, theirs)
        value = MetricValue(
            name=metric.label,
            path=found.path,
            value=found.value,
            at_least=metric.at_least,
            at_most=metric.at_most,
            held=metric.admits(found.value),
            scores=found.scores,
            worst_call=found.worst_call,
        )
        if not value.held and not metric.admits(own := score(metric, theirs, theirs).value):
            raise DeclarationError(
                f"{metric.label} is {metric_number(own)} for eager against itself, so no variant could be "
                f"{metric_limit(value)}; is the limit the wrong way round?"
            )
        self.values.append(value)
        if not value.held:
            text = f"{metric.label} is {metric_number(found.value)}, and must be {metric_limit(value)}"
            worst = f"; call {found.worst_call} of {len(ours)} is the worst" if found.worst_call and ours[1:] else ""
            yield Finding(check, Kind.BUDGET, text + worst, path=found.path, numeric=True)


@check(CheckId.METRICS, Phase.BUILD, applies=lambda declared: declared.declaration.metrics)
def metrics(scoring: Scoring) -> Iterator[Remark]:
    """Each task metric, over all inputs and against full-precision eager, is within its limit."""
    return scoring.findings(CheckId.METRICS)
