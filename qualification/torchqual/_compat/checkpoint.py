"""Activation checkpointing, its wrappers, and the dispatch modes that it may run under."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchqual._compat.probe import Feature, require

Call = Callable[..., Any]


def whole_block_cuda_graphs_fail() -> bool:
    """Whether CUDA graphs of a checkpointed block are known to raise: its inputs die at other times in the replay."""
    return torch.__version__.startswith("2.11.")


def unwrap(module: nn.Module) -> tuple[nn.Module, bool]:
    """The module inside any checkpoint, offload and FSDP wrappers, and whether one of them checkpoints it."""
    require(Feature.REGIONS)
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

    checkpointed = False
    while True:
        checkpointed |= isinstance(module, CheckpointWrapper)
        children = module._modules
        inner = children.get("_checkpoint_wrapped_module", children.get("_fsdp_wrapped_module"))
        if inner is None:
            return module, checkpointed
        module = inner


def current_checkpoint() -> tuple[Any, Any]:
    """The innermost running non-reentrant checkpoint, and a token for this recomputation of it. Each may be None.

    Torch names a checkpoint only in the closures of its saved-tensor hooks.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    pack = inspect.unwrap(hooks[0]) if hooks else None
    if not inspect.isfunction(pack) or pack.__module__ != "torch.utils.checkpoint":
        return None, None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    return cells["frame"].cell_contents, None


def replace_recomputation(checkpoint: Any, function: Call) -> None:
    checkpoint.recompute_fn = function


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_early_stop(error: BaseException) -> bool:
    """Checkpointing raises this to end a recomputation once it has every saved tensor."""
    from torch.utils.checkpoint import _StopRecomputationError

    return isinstance(error, _StopRecomputationError)


def watching_mode() -> str | None:
    """The name of a dispatch mode in force that must see every operator, so that dynamo compiles nothing under it."""
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    return next((type(mode).__name__ for mode in _get_current_dispatch_mode_stack() if _watches(mode)), None)


@contextmanager
def guards_blind_to_modes() -> Iterator[None]:
    """Let graphs run in this thread although a mode watches. The mode sees their library calls, and no fused kernel."""
    from torch._C._dynamo.guards import set_is_in_mode_without_ignore_compile_internals as let_guards_see_modes

    if not watching_mode():
        yield
        return
    let_guards_see_modes(False)
    try:
        yield
    finally:
        # The switch is the thread's own, and nothing would turn it off again in one of autograd's threads.
        let_guards_see_modes(threading.current_thread() is threading.main_thread())


def _watches(mode: Any) -> bool:
    return not mode.is_infra_mode() and not mode.ignore_compile_internals()
