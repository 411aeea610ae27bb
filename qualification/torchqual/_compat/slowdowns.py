"""Why compiled code is slower than it could be. Dynamo traces in every process, so no cache hides its part."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from torchqual._compat.dynamo import EAGER_USERS_OF_DYNAMO
from torchqual._compat.logs import listen
from torchqual._compat.probe import Feature, available

NOT_THE_USERS = ("<", f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_SKIPPING = re.compile(r"^(?:skipping cudagraphs? due to )+")


class Event(NamedTuple):
    reason: str
    file: str | None = None
    line: int | None = None
    advice: str | None = None


Heard = Callable[[Event], None]


@contextmanager
def watch_graph_breaks(heard: Heard) -> Iterator[None]:
    if not available(Feature.SLOWDOWNS):
        yield
        return
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    log = InstructionTranslatorBase.log_graph_break

    def log_graph_break(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged:
            stack = [(frame.filename, frame.lineno) for frame in getattr(exc, "real_stack", None) or ()]
            file, line = _users_frame(stack or [(translator.f_code.co_filename, translator.lineno)])
            title, _, rest = str(exc).strip().partition("\n")
            explanation, hint = (re.search(rf"{word}: (.+)", rest) for word in ("Explanation", "Hint"))
            words = f"{title.rstrip('.')}: {explanation[1]}" if explanation else title
            heard(Event(words, file, line, hint[1] if hint else None))
        log(translator, code_options, reason, exc)

    with patch.object(InstructionTranslatorBase, "log_graph_break", log_graph_break):
        yield


@contextmanager
def watch_recompiles(heard: Heard) -> Iterator[None]:
    if not available(Feature.SLOWDOWNS):
        yield
        return
    from torch._dynamo import convert_frame

    find = convert_frame.get_and_maybe_log_recompilation_reasons

    def reasons_of(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> list[str]:
        reasons, code = find(entries, frame, *args, **kwargs), frame.f_code
        if not (kwargs.get("skip_logging") or any(folder in code.co_filename for folder in EAGER_USERS_OF_DYNAMO)):
            text = reasons[0] if reasons else "torch gives no reason"
            guard = re.sub(r"^\S*\d+/\d+\S*: ", "", text.partition("\n")[0]).partition("  # ")[0].strip()
            heard(Event(guard, *_users_frame([(code.co_filename, code.co_firstlineno), *_frames_in(text)])))
        return reasons

    with patch.object(convert_frame, "get_and_maybe_log_recompilation_reasons", reasons_of):
        yield


@contextmanager
def watch_cuda_graph_refusals(heard: Heard) -> Iterator[None]:
    """A graph keeps its reasons in the cache, but torch logs only some of them, and others only in a call."""
    if not available(Feature.SLOWDOWNS):
        yield
        return
    from torch._inductor import config
    from torch._inductor.output_code import CompiledFxGraph

    finish = CompiledFxGraph.post_compile

    def refused(text: str) -> None:
        reason = _SKIPPING.sub("", text).partition("Found from")[0].strip().partition("\n")[0].rstrip(". ")
        heard(Event(reason.removeprefix("['").removesuffix("']"), *_users_frame(_frames_in(text))))

    @functools.wraps(finish)
    def post_compile(graph: Any, *args: Any, **kwargs: Any) -> None:
        finish(graph, *args, **kwargs)
        if config.triton.cudagraphs:
            for text in _refusals(graph):
                refused(text)

    with (
        patch.object(CompiledFxGraph, "post_compile", post_compile),
        listen("torch._inductor.cudagraph_utils.__cudagraphs", logging.WARNING, "", refused),
    ):
        yield


def _refusals(graph: Any) -> list[str]:
    if "cuda" not in graph.device_types:
        return ["the graph does not run on a CUDA device"]
    if graph.disabled_cudagraphs_reason:
        return [graph.disabled_cudagraphs_reason]
    if graph.cudagraph_info and graph.cudagraph_info.cudagraph_fail_reasons:
        return list(graph.cudagraph_info.cudagraph_fail_reasons)
    if graph.partition_maps is None or len(graph.partition_maps) == 1:
        return []
    outcome = f"split it into {len(graph.partition_maps)} CUDA graphs" if graph.partition_maps else "fill the graph"
    return [f"operators that cannot be captured {outcome}; TORCH_LOGS=cudagraphs names them, on an empty cache"]


@contextmanager
def naming_cpu_kernels() -> Iterator[None]:
    """torch.compile's loaded C++ kernels become profiler events, which otherwise takes another build."""
    with ExitStack() as stack:
        if available(Feature.SLOWDOWNS):
            from torch._inductor.codecache import PyCodeCache

            for module in dict.fromkeys(PyCodeCache.modules):
                kernels = {name: each for name, each in vars(module).items() if name.startswith("cpp_fused")}
                stack.enter_context(patch.dict(vars(module), {name: _named(name, kernels[name]) for name in kernels}))
        yield


def _named(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with torch.profiler.record_function(name):
            return kernel(*args)

    return call


def _frames_in(text: str) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in _FRAME.findall(text)]


def _users_frame(stack: Iterable[tuple[str, int]]) -> tuple[str | None, int | None]:
    """The innermost one that is neither torch's nor ours."""
    frames = [frame for frame in stack if not frame[0].startswith(NOT_THE_USERS)]
    return frames[-1] if frames else (None, None)
