"""Activation checkpointing and its wrappers."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Call = Callable[..., Any]


def unwrap(module: nn.Module) -> tuple[nn.Module, bool]:
    """The module inside any checkpoint, offload and FSDP wrappers, and whether one of them checkpoints it."""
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
