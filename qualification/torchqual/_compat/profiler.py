"""The autograd profiler's raw events."""

from typing import Any

from torchqual._compat.probe import Feature, require


def allocations(profile: Any) -> list[int]:
    """Bytes allocated, or if negative freed, in order, during a profile with `profile_memory`."""
    require(Feature.PROFILER)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def operator_spans(profile: Any) -> list[tuple[str, int, int]]:
    """Name, start and end of each event of a finished autograd profile, without its slow Python parsing."""
    require(Feature.PROFILER)
    return [(event.name(), event.start_ns(), event.end_ns()) for event in profile.kineto_results.events()]


def is_compiler_span(name: str) -> bool:
    """Whether a profiler event is the compiler at work, whose operators run on fake tensors."""
    return name.endswith("(dynamo_timed)")


def is_backward_span(name: str) -> bool:
    """Whether a profiler event is one node of a backward pass."""
    return name.startswith("autograd::engine::evaluate_function")


def is_compiled_backward_span(name: str) -> bool:
    return name == "CompiledFunctionBackward"
