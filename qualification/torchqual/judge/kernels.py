"""What was seen of a variant's kernels, and what that means for it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchqual.findings import Caveat, CaveatKind, CheckId, Finding, Kind, Note, Phase, Remark, check
from torchqual.judge.sides import listed
from torchqual.report.measured import Kernels, WrongKernel
from torchqual.report.text import kernel_fault

ID = CheckId.KERNELS
NOT_JUDGED = "only Inductor's kernels are judged, and by default only in 16 bits or fewer; see `kernels = True`"


@dataclass
class KernelEvidence:
    figures: Kernels | None = None
    """None where no kernel was to be judged."""
    opted_out: bool = False
    obstacles: Counter[str] = field(default_factory=Counter)
    """How many kernels each of these kept from being judged."""
    unmapped: bool = False
    """Whether compiled code ran that cannot be observed at all."""
    skipped_shapes: int = 0
    other_bits: bool = False
    """Whether an observed run's results differed from the unobserved one's."""


@check(ID, Phase.BUILD)
def kernels(evidence: KernelEvidence) -> Iterator[Remark]:
    """Each buffer that a kernel writes is within the rounding of that kernel's own piece of the graph."""
    if evidence.opted_out:
        yield Caveat(
            CaveatKind.KERNELS_NOT_JUDGED, "`kernels = False`, so a fault inside can hide in the output's noise"
        )
    if (figures := evidence.figures) is None:
        return
    if figures.wrong:
        yield from map(kernel_finding, figures.wrong)
        return
    if evidence.unmapped:
        text = (
            "compiled code ran whose kernels cannot be observed, as with a package that torchqual did not build, "
            "the option cpp_wrapper, or a torch that it does not know"
        )
        yield Caveat(CaveatKind.KERNELS_NOT_JUDGED, text)
    if evidence.obstacles:
        reasons = listed(reason for reason, _ in evidence.obstacles.most_common())
        text = f"{figures.total - figures.judged} of {figures.total} kernels were not judged: {reasons}"
        yield Caveat(CaveatKind.KERNELS_NOT_JUDGED, text)
    if evidence.skipped_shapes:
        yield Note(f"the kernels also ran at {evidence.skipped_shapes} further shapes, where only outputs were judged")
    if evidence.other_bits:
        yield Note("a graph gave other bits when it was observed than when it was not, as atomic additions do")


def kernel_finding(kernel: WrongKernel) -> Finding:
    return Finding(ID, Kind.KERNEL, describe(kernel), call=kernel.call)


def describe(kernel: WrongKernel) -> str:
    return f"{place_of(kernel)}: {kernel_fault(kernel)}"


def place_of(kernel: WrongKernel) -> str:
    *earlier, last = kernel.kernels or ["the code that calls the kernels"]
    parts = [f"{last} ({listed(kernel.operators, 6)})" + (" of the backward pass" if kernel.backward else "")]
    if kernel.modules:
        parts[0] += f" in module {kernel.modules[0]}"
    if others := kernel.modules[1:]:
        parts.append(f"fused with {listed(others)}")
    if kernel.file:
        parts.append(f"from {kernel.file}:{kernel.line}")
    if earlier:
        parts.append(f"judged together with {listed(earlier[::-1], 1)}")
    return ", ".join(parts)
