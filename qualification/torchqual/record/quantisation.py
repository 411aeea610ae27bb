"""Whether a model quantises its activations, and not only its weights. It is found by watching one call.

Quantised weights are the same on both sides, so compiled code must match eager as closely as ever. Activations that
differ in their last bit can round to different steps, and the two sides then part by as much as quantising costs.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchqual._compat.tensors import TorchDispatchMode, pytree, storage_key
from torchqual._util.devices import release_memory
from torchqual._util.tree import drained, tensors_in
from torchqual._util.tree.tensors import inner_tensors
from torchqual.declare.subject import Side
from torchqual.declare.target import Call, intercept_targets, modules_of, weights_of
from torchqual.record.golden import working_dtype

# Operators that round without changing the dtype, or quantise inside. Any other shows it by its result's dtype.
ROUNDING = frozenset(
    (
        *("round", "floor", "ceil", "trunc", "floor_divide", "fused_moving_avg_obs_fq_helper"),
        *("linear_dynamic", "linear_relu_dynamic", "conv1d_dynamic", "conv2d_dynamic", "conv3d_dynamic"),
        *("quantized_lstm", "quantized_gru", "dyn_quant_matmul_4bit"),
    )
)
# A kernel that no operator shows may have quantised their operands.
NARROW_PRODUCTS = frozenset(("int_mm", "scaled_mm", "scaled_mm_v2", "scaled_grouped_mm"))


def quantises_activations(side: Side) -> bool:
    """The call is made on a fresh model, so that `side` keeps its state."""
    if side.quantises_activations is None:
        suspect = side.step is not None or _has_quantised_weights(side.model)
        count = _roundings(side, side.step) if suspect else 0
        # What the model rounds without the step, such as coordinates, is not the step's doing.
        own = _roundings(side, None) if count and side.step else 0
        side.quantises_activations = count > own
    return side.quantises_activations


def _has_quantised_weights(model: Any) -> bool:
    layers = [layer for module in modules_of(model).values() for layer in module.modules()]
    if any(type(layer).__module__.startswith("torch.ao.nn.quantized") for layer in layers):
        return True  # these keep their weights packed, out of sight
    return any(inner_tensors(weight) or _is_narrow(weight) for weight in weights_of(model).values())


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 and tensor.dtype != torch.bool


def _roundings(side: Side, step: Any) -> int:
    """How many operators of the target round an activation, in the first call."""
    counter = _RoundingCounter()

    def watched(_: str, method: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        counter.activations.update(_storages(tensors_in((args, kwargs)).values()))
        with counter:
            return method(*args, **kwargs)

    # A second model may not fit, and some operators refuse to be watched. Tight limits are the safe side.
    with suppress(Exception), torch.no_grad():
        fresh, targets = side.subject.side(step), side.subject.targets
        args, kwargs = fresh.calls()[0]
        counter.working_size = working_dtype(fresh.model, targets, (args, kwargs)).itemsize
        with intercept_targets(fresh.model, targets, watched):
            drained(fresh.call(args, kwargs))
        del fresh, args, kwargs
    if side.subject.device.type != "cpu":
        release_memory()
    return counter.count


class _RoundingCounter(TorchDispatchMode):
    """An activation is whatever is computed from the target's arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.activations: set[int] = set()
        self.working_size = 4
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented  # the quantised weight goes first, and the operators that it uses come here
        result = func(*args, **(kwargs or {}))
        given = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        made = [each for each in pytree.tree_leaves(result) if isinstance(each, Tensor)]
        active = [tensor for tensor in given if self.activations & _storages([tensor])]
        if active:
            self.activations |= _storages(made)
        else:
            self.activations -= _storages(made)  # an activation that was freed may have left them its address
        name = func.overloadpacket.__name__.strip("_")
        if name in NARROW_PRODUCTS or any(self._rounds(name, tensor, made) for tensor in active):
            self.count += 1
        return result

    def _rounds(self, name: str, activation: Tensor, made: list[Tensor]) -> bool:
        if not activation.is_floating_point():
            return False
        if name in ROUNDING or name.startswith("fake_quantize"):
            return True
        widest = min(activation.itemsize, self.working_size)
        return any(tensor.itemsize < widest and tensor.dtype != torch.bool for tensor in made)


def _storages(tensors: Any) -> set[int]:
    return {storage_key(tensor) for tensor in tensors if tensor.layout == torch.strided}
