"""The report, as typed data. Its JSON and its schema are both made from these classes."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from torchqual.findings import Caveat, Finding, Status
from torchqual.report.measured import Count, Measured, MetricLimit, Part, Span

FORMAT = 1


class Verdict(StrEnum):
    QUALIFIED = "qualified"
    FAILED = "failed"
    INCOMPLETE = "incomplete"
    SKIPPED = "skipped"


class CheckResult(Part):
    name: str
    nodeid: str
    description: str
    shared: Annotated[bool, Meta(description="A test of the class that takes no variant.")]
    status: Status
    messages: list[str]
    findings: list[Finding] = field(default_factory=list)
    log: str = ""


class DeclaredBounds(Part):
    mean: float | None
    p99: float | None
    max: float | None
    relative_rms: float | None
    mismatches: float
    finite: bool


class DeclaredSweep(Part):
    sizes: dict[str, Span]
    layouts: list[str]
    values: Span | None
    examples: Count
    recompiles: Count


class Declarations(Part):
    bounds: DeclaredBounds | None
    lossy_budget: DeclaredBounds | None
    min_speedup: float | None
    max_warm_start_s: float | None
    reuses_outputs: bool
    sweep: DeclaredSweep | None = None
    metrics: list[MetricLimit] | None = None
    lossy_metrics: list[MetricLimit] | None = None


class Result(Measured, kw_only=True):
    """One variant of one model."""

    id: Annotated[str, Meta(description="file::Class[variant]")]
    model: str
    variant: str
    run: Annotated[Count, Meta(description="Index into runs.")]
    verdict: Verdict
    reason: str | None
    known_failure: str | None
    margin: Annotated[float | None, Meta(description="The unused share of the nearest limit; negative when over.")]
    rerun: str
    settings: Annotated[dict[str, str], Meta(description="Compile options, as reprs.")]
    declared: Declarations
    checks: list[CheckResult]
    notes: list[str]
    caveats: list[Caveat] = field(default_factory=lambda: [])  # unlike with `list`, an empty one is written too
    failure_folder: Annotated[str | None, Meta(description="Relative to the report.")] = None
    shipped: Annotated[list[str] | None, Meta(description="The files that were put in place after the pass.")] = None
    about: Annotated[str | None, Meta(description="The class's docstring.")] = None

    @property
    def class_id(self) -> str:
        return self.id.removesuffix(f"[{self.variant}]")

    @property
    def label(self) -> str:
        return f"{self.model}[{self.variant}]"


class Environment(Struct, kw_only=True):
    """Every field is null if nothing was collected."""

    device_name: str | None = None
    cores: int | None = None
    driver: str | None = None
    cuda: str | None = None
    torch: str | None = None
    triton: str | None = None
    python: str | None = None
    torchqual: str | None = None
    commit: str | None = None
    uncommitted_changes: bool | None = None
    compiler: Annotated[str | None, Meta(description="Of C++.")] = None
    libraries: Annotated[dict[str, str] | None, Meta(description="Versions of common model libraries.")] = None
    variables: Annotated[dict[str, str] | None, Meta(description="Those that steer torch's compiler.")] = None


class Run(Part):
    id: str
    device: str
    environment: Environment
    options: Annotated[dict[str, Any], Meta(description="self.options, without secrets.")]
    command: str
    started: Annotated[str, Meta(description="ISO 8601, UTC")]
    duration_s: float
    jobs: Annotated[Count, Meta(description="How many builds could share the machine.")]
    shard: Annotated[tuple[Count, Count] | None, Meta(description="[I, N]")]
    collected: Annotated[list[str], Meta(description="The id of every variant, selected or not.")]
    problems: Annotated[list[str], Meta(description="Why the run is incomplete.")]
    regressions: Annotated[list[str], Meta(description="Variants of the baseline that have vanished.")]
    differences: Annotated[list[str] | None, Meta(description="Between the baseline's environment and this.")] = None


class Report(Part):
    """torchqual report, format 1"""

    format: Literal[1]
    verdict: Verdict
    device: Annotated[
        str, Meta(description="A torch device string. In a merged report, the first GPU if there is one.")
    ]
    reasons: Annotated[list[str], Meta(description="Causes of the verdict that belong to no one result.")]
    deselected: Annotated[list[str], Meta(description="Ids of variants that were collected and not run.")]
    runs: Annotated[list[Run], Meta(min_length=1)]
    results: list[Result]
