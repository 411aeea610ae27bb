"""The restart check: a warm process against the cold one."""

from collections.abc import Iterator
from typing import Any

from torchqual._util.tree import Flat
from torchqual.comparison import Bounds, compare
from torchqual.judge.judge import Finding
from torchqual.record.observe import Recording
from torchqual.record.reference import Reference
from torchqual.record.state import same_leaves

REPAIR = "call torchqual.reuse_autotuning() before compiling, as the built-in recipes do"
REPEAT_ROOM = 3.0


def cache_findings(
    check: str, start: str, cold: dict[str, Any], warm: dict[str, Any], inductor: bool
) -> Iterator[Finding]:
    """`start` names the warm process in the messages; `inductor` is whether Inductor graphs ran in the cold one."""
    why = f"; torch says: {warm['reasons'][0]}" if warm["reasons"] else ""
    if warm["graph_miss"]:
        cause = (
            why or "; the graph or its settings differ between processes, as with a baked-in id, time or random number"
        )
        yield Finding(
            check, "cache miss", f"{start} missed the graph cache {warm['graph_miss']} times, allowed 0{cause}"
        )
    elif warm["graph_bypass"]:
        yield Finding(
            check, "cache bypass", f"{start} bypassed the graph cache {warm['graph_bypass']} times, allowed 0{why}"
        )
    elif inductor and not warm["graph_hit"]:
        yield Finding(check, "cache miss", f"{start} never hit the graph cache; are Inductor's caches turned off?{why}")
    if warm["kernels_timed"]:
        text = (
            f"{start} timed kernels {warm['kernels_timed']} times (cold: {cold['kernels_timed']}), allowed 0; {REPAIR}"
        )
        yield Finding(check, "re-tuned", text)


def output_findings(
    check: str, start: str, cold: Recording, warm: Recording, reference: Reference
) -> Iterator[Finding]:
    """Warm may differ from cold only by what repeating a call does, which is usually nothing."""
    if warm.error:
        yield Finding(check, "error", f"{start} raised {warm.error}", len(warm.calls) + 1)
    if reference.unrepeatable:
        return
    spread = max(_repeat_spread(cold, reference), _repeat_spread(warm, reference))
    allowed = Bounds(relative_rms=REPEAT_ROOM * spread, finite=False) if spread else Bounds(max=0, finite=False)
    for number, (ours, theirs) in enumerate(zip(warm.calls, cold.calls, strict=False), 1):
        if (
            not same_leaves(ours.outputs, theirs.outputs)
            and (found := compare(ours.outputs, theirs.outputs, bounds=allowed)).mismatches
        ):
            detail = f"by up to {found.max:.3g}" if found.outputs else "in structure"
            repeating = f"a relative RMS of {spread:.3g}" if spread else "nothing"
            text = f"{start} differs from the cold one {detail}; repeating a call changes {repeating}"
            yield Finding(check, "values", f"{found.mismatches[0].path}: {text}", number)
            return


def same_outputs(cold: Recording, warm: Recording) -> bool:
    pairs = zip(warm.calls, cold.calls, strict=False)
    return not warm.error and all(same_leaves(ours.outputs, theirs.outputs) for ours, theirs in pairs)


def _repeat_spread(recording: Recording, reference: Reference) -> float:
    pairs: list[tuple[Flat, Flat]] = []
    if recording.repeat is not None and not reference.stateful:
        pairs.append((recording.repeat, recording.calls[0].outputs))
    elif reference.second:  # with state a repeat says nothing, so eager's two runs stand in
        pairs += [
            (one.outputs, other.outputs)
            for one, other in zip(reference.second.calls, reference.eager.calls, strict=True)
        ]
    gauge = Bounds(relative_rms=0, finite=False)
    limits = [limit for pair in pairs for output in compare(*pair, bounds=gauge).outputs for limit in output.limits]
    return min(max((limit.measured for limit in limits), default=0.0), reference.precision.ceiling)
