"""What the phases measure of one variant, as the report holds it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from torchqual.findings import Basis, CheckId, Limit

Count = Annotated[int, Meta(ge=0)]
Base64 = Annotated[str, Meta(pattern="^[A-Za-z0-9+/=]*$")]
Length = Annotated[int, Meta(ge=1)]
TRACES = "qualification-traces"
"""A folder beside the report."""


class Part(Struct, kw_only=True, omit_defaults=True):
    """A field that has a default is optional in the JSON, and is left out while it has that value."""


class Evidence(Part):
    ran: Annotated[
        list[str], Meta(description="The runtimes that were entered: dynamo, inductor, package, onnx, external.")
    ]
    graphs: Count
    recompiles: Count
    graph_breaks: Count
    break_reasons: list[str]
    eager_operators: Annotated[
        tuple[Count, Count], Meta(description="Outermost operators run eagerly by the candidate, and by eager.")
    ]


class Slowdown(Part):
    reason: str
    file: Annotated[str | None, Meta(description="The innermost source that is not torch's.")]
    line: Count | None
    count: Count
    advice: Annotated[str | None, Meta(description="torch's own.")] = None


class Slowdowns(Part):
    """Each list has at most 100 entries, in the order in which they came."""

    graph_breaks: list[Slowdown]
    recompiles: list[Slowdown]
    cuda_graphs: Annotated[list[Slowdown], Meta(description="Why they were refused, where they were asked for.")]


class KernelTime(Part):
    """For one call."""

    name: str
    seconds: float
    launches: float


class SideProfile(Part):
    total_s: Annotated[float, Meta(description="Of all kernels, for one call.")]
    kernels: Annotated[list[KernelTime], Meta(description="Those that take longest.")]
    trace: Annotated[str, Meta(pattern=r"^[\w-]+\.json\.gz$", description=f"A file in {TRACES}.")]


class Profile(Part):
    eager: SideProfile
    compiled: SideProfile


class MetricLimit(Part):
    name: str
    at_least: float | None
    at_most: float | None


class MetricValue(MetricLimit):
    path: str
    value: float
    held: bool
    scores: Annotated[Count, Meta(description="How many went into the value.")]
    worst_call: Count | None


class Start(Part):
    """One process's way to its first result."""

    seconds: float
    kernels_timed: Count
    packages_built: Count
    graph_hit: Count
    graph_miss: Count
    graph_bypass: Count
    autograd_hit: Count
    autograd_miss: Count
    autograd_bypass: Count
    reasons: list[str]
    same_bits: Annotated[
        bool | None, Meta(description="Of a later start: whether its outputs are the cold start's, bit for bit.")
    ] = None


class Startup(Part):
    cold_s: float
    warm_s: float
    warm_retuned: Count
    cold: Start
    warm: Start


class Output(Part):
    """One tensor of one call. `mean`, `p99` and `max` are of |candidate - eager|."""

    check: str
    call: Annotated[Count, Meta(description="Counted from 1.")]
    path: str
    shape: tuple[Count, ...]
    dtype: str
    mean: float
    p99: float
    max: float
    worst: tuple[Count, ...]
    rms: float
    noise: Annotated[float | None, Meta(description="Eager's mean distance from golden.")]
    used: Annotated[float, Meta(description="Measured over allowed, for the nearest limit.")]
    limits: list[Limit]
    sensitivity: dict[str, float]
    repeat: Annotated[Count, Meta(description="How often that input had been called before.")] = 0

    def mean_error(self) -> "MeanError | None":
        for limit in self.limits:
            if limit.statistic in ("mean", "mismatches") and limit.allowed:
                return MeanError(self.call, self.repeat, self.path, limit.measured, limit.allowed, limit.basis)
        return None


class MeanError(Struct, array_like=True):
    """What a baseline needs of an output."""

    call: Count
    repeat: Count
    path: str
    measured: float
    allowed: Annotated[float, Meta(gt=0)]
    basis: Basis


class Timing(Part):
    median_s: float
    iqr_s: float
    samples_s: Annotated[list[float], Meta(min_length=1)]
    peak_bytes: Count
    disturbed: Annotated[Count, Meta(description="Further rounds, which were slow and are not among the samples.")] = 0
    quarters_s: Annotated[list[float], Meta(description="The median that each quarter of the timing gave.")] = []


class Latency(Part):
    eager: Timing
    compiled: Timing
    speedup: float
    speedup_quartiles: tuple[float, float]
    break_even_calls: Count | None
    interleaved: bool
    memory_counted: Annotated[bool, Meta(description="False where the runtime allocates out of torch's sight.")] = True
    speedup_interval: Annotated[tuple[float, float] | None, Meta(description="Where a repeat should fall.")] = None

    @property
    def span(self) -> tuple[float, float]:
        return self.speedup_interval or self.speedup_quartiles

    @property
    def compiled_bytes(self) -> int | None:
        return self.compiled.peak_bytes if self.memory_counted else None


class PackageFile(Part):
    path: str
    sha256: str
    size: Annotated[Count | None, Meta(description="In bytes.")] = None


class Provenance(Part):
    """SHA-256 hashes."""

    weights: str
    inputs: str
    packages: list[PackageFile]
    weights_files: Annotated[list[PackageFile] | None, Meta(description="What the packages need beside them.")] = None


class Span(Part):
    """The least and greatest value of a size. None is no upper limit."""

    least: float
    greatest: float | None
    step: int = 1


class Swept(Part):
    tried: list[str]


class WrongKernel(Part):
    kernels: Annotated[list[str], Meta(description="Several where only the last one's buffer is a value of the graph.")]
    operators: list[str]
    modules: Annotated[list[str], Meta(description="The one that does most of its work comes first.")]
    file: str | None
    line: Count | None
    backward: bool
    limit: Limit | None
    mismatch: Annotated[str | None, Meta(description="What is wrong, where that is not a value.")]
    call: Annotated[Count | None, Meta(description="Null for an input that was not declared.")] = None


class KernelError(Struct, array_like=True):
    """The buffer of one kernel that came nearest its limit."""

    position: Annotated[Count, Meta(description="In the order in which the kernels run, counted from 1.")]
    kernel: str
    module: str
    used: Annotated[float, Meta(description="Measured over allowed, when the verdict was no longer in doubt.")]
    backward: bool


class Kernels(Part):
    """A kernel counts once for each place in the generated code that launches it."""

    total: Count
    judged: Count
    buffers: Annotated[Count, Meta(description="Comparisons made, over all shapes.")]
    graphs: Count
    shapes: Annotated[Count, Meta(description="Summed over the graphs.")]
    seconds: Annotated[float, Meta(description="What judging them took, the further calls included.")]
    peak_bytes: Annotated[Count, Meta(description="On a GPU, what those calls took beyond the weights.")]
    wrong: list[WrongKernel]
    depth: Annotated[list[KernelError] | None, Meta(description="At most 200: the worst of each stretch.")] = None


class TieSite(Part):
    """One operator at one line of source, over all calls."""

    operator: str
    file: str | None
    line: Count | None
    choices: Annotated[Count, Meta(description="How many it made: one for each element of its results.")]
    admitted: Annotated[Count, Meta(description="How many of them the candidate made otherwise than eager.")]
    shares: Annotated[
        list[Count],
        Meta(description="The admitted ones by the gap between their scores, in tenths of the allowed gap, if known."),
    ]


class Ties(Part):
    admitted: Count
    sites: Annotated[list[TieSite], Meta(description="At most 50: those with the most admitted ties.")]


class SnapshotUse(Part):
    torch: Annotated[str, Meta(description="The version that the snapshot was taken on.")]
    device: str
    tensors: Annotated[Count, Meta(description="How many were compared with it.")]
    used: Annotated[float, Meta(description="Measured over allowed, for the nearest limit.")]


class Diagnosis(Part):
    stage: str | None
    subsystem: str | None
    submodule: str | None
    cures: list[dict[str, bool | int]]
    summary: str


class Change(Part):
    regression: bool
    text: str
    kind: str | None = None


class Steps(Part):
    label: str
    index: list[Count]
    candidate: list[float]
    eager: list[float] | None


class Image(Part):
    """JPEG, and PNG for the error."""

    eager: Base64
    compiled: Base64
    error: Base64
    error_max: float
    size: tuple[Length, Length]
    mark: tuple[Count, Count]


class Series(Part):
    first: Count
    eager: list[float]
    compiled: list[float]


class Picture(Part):
    """What the page draws of the worst output: an image, or else a series."""

    call: Count
    path: str
    worst: tuple[Count, ...]
    against: Literal["eager", "golden"]
    octaves: Annotated[dict[str, list[tuple[int, int]]], Meta(description="[floor(log2(error)), count] pairs.")]
    steps: Steps | None
    image: Image | None = None
    series: Series | None = None


class Measured(Part, kw_only=True):
    calls: Count | None = None
    calls_made: Count | None = None
    repeats: Annotated[Count | None, Meta(description="Further calls, made to reach the steady state.")] = None
    precision: str | None = None
    weight_bytes: Annotated[Count | None, Meta(description="The stand-in's, where it runs no package.")] = None
    evidence: Evidence | None = None
    build: Start | None = None
    outputs: Annotated[list[Output] | None, Meta(description="At most 200: those nearest their limits.")] = None
    other_errors: Annotated[list[MeanError] | None, Meta(description="Of the outputs beyond those 200.")] = None
    output_paths: Annotated[list[str] | None, Meta(description="Of every tensor that a call returned.")] = None
    lossy: Annotated[list[Output] | None, Meta(description="The lossy step in eager against full precision.")] = None
    loss: Annotated[float | None, Meta(description="Mean distance from full-precision eager, over its RMS.")] = None
    metrics: Annotated[list[MetricValue] | None, Meta(description="Against full-precision eager.")] = None
    lossy_metrics: Annotated[list[MetricValue] | None, Meta(description="Of the lossy step alone, in eager.")] = None
    kernels: Kernels | None = None
    snapshot: SnapshotUse | None = None
    ranks: Annotated[Count | None, Meta(description="Processes for each side. The figures are rank 0's.")] = None
    ties: Annotated[Ties | None, Meta(description="Null where the model makes no discrete choice.")] = None
    picture: Picture | None = None
    provenance: Provenance | None = None
    ranges: Annotated[dict[str, Span] | None, Meta(description="The sizes that each package accepts.")] = None
    sweep: Swept | None = None
    startup: Startup | None = None
    carried_folder: Start | None = None
    carried_artifacts: Start | None = None
    latency: Latency | None = None
    slowdowns: Slowdowns | None = None
    profile: Profile | None = None
    diagnosis: Diagnosis | None = None
    changes: Annotated[list[Change] | None, Meta(description="Since the baseline.")] = None

    @property
    def compared(self) -> list[Output]:
        return [*(self.outputs or ()), *(self.lossy or ())]


def loss_of(outputs: Iterable[Output]) -> float | None:
    """Of the worst output, over all its calls: the mean error over the RMS, or the share of integers that differ."""
    errors: defaultdict[str, float] = defaultdict(float)
    sizes: defaultdict[str, float] = defaultdict(float)
    for output in outputs:
        if output.check in (CheckId.ERROR, CheckId.LOSSY_BUDGET):
            count, key = math.prod(output.shape), f"{output.check} {output.path}"
            differing = [limit.measured for limit in output.limits if limit.basis is Basis.EXACT]
            errors[key] += count * (differing[0] if differing else output.mean)
            sizes[key] += count * (1 if differing else output.rms)
    shares = (errors[key] / size for key, size in sizes.items() if size)
    return max((math.inf if math.isnan(share) else share for share in shares), default=None)
