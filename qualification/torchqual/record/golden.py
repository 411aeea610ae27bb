"""Golden: the eager model with the same rounded weights and inputs, cast up at the target's boundary."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchqual._compat.settings import uses_tf32, without_tf32
from torchqual._compat.tensors import TorchDispatchMode, pytree, version_of, writes_in_place
from torchqual._util.devices import release_memory
from torchqual._util.errors import first_line
from torchqual._util.tree import map_tensors, replace_tensors, tensors_in
from torchqual._util.tree.tensors import is_distributed
from torchqual.comparison.precision import FLOAT32, TF32, Precision, precision_of
from torchqual.declare.target import Call, intercept_targets, locate, modules_of, never_called, weights_of

T = TypeVar("T")
Dtypes = dict[str, torch.dtype]
CONVOLUTIONS = [getattr(torch, f"{name}{axes}d") for name in ("conv", "conv_transpose") for axes in (1, 2, 3)]
CUDNN_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.RNNBase)


class _Way(Enum):
    """How the weights are cast up, in the order in which that is tried."""

    THROUGHOUT = "at once"
    IN_EACH_CALL = "for each call of the target"
    """A pipeline may ask the target for its dtype, and hand a tensor of that dtype to a part that stays narrow."""
    BY_OPERATOR = "one operator at a time"


@dataclass(frozen=True)
class CallDtypes:
    """By path: of a call's arguments as it got them and as it left them, and of its result."""

    given: Dtypes = field(default_factory=dict)
    left: Dtypes = field(default_factory=dict)
    returned: Dtypes = field(default_factory=dict)


@dataclass
class Boundary:
    """The dtypes that went into and came out of eager's target, call by call."""

    calls: dict[str, list[CallDtypes]] = field(default_factory=dict)
    autocast: torch.dtype | None = None

    @contextmanager
    def listening(self, model: Any, targets: Sequence[str], device: torch.device) -> Iterator[None]:
        """Raises DeclarationError at its end if a target was never called."""

        def note(target: str, method: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
            given = _dtypes((args, kwargs))
            if torch.is_autocast_enabled(device.type):
                self.autocast = torch.get_autocast_dtype(device.type)
            result = method(*args, **kwargs)
            self.calls.setdefault(target, []).append(CallDtypes(given, _dtypes((args, kwargs)), _dtypes(result)))
            return result

        with intercept_targets(model, targets, note) as called:
            yield
        if missed := [target for target in targets if target not in called]:
            raise never_called(missed[0])


def working_dtype(model: Any, targets: Sequence[str], arguments: Any) -> torch.dtype:
    """The dtype that holds most of the targets' weights, or without any, most of the arguments."""
    weights = {id(each): each for target in targets for each in weights_of(locate(model, target)[0]).values()}
    for tensors in (weights.values(), tensors_in(arguments).values()):
        sizes: Counter[torch.dtype] = Counter()
        for tensor in tensors:
            if tensor.is_floating_point():
                sizes[tensor.dtype] += tensor.numel()
        if sizes:
            return sizes.most_common(1)[0][0]
    return torch.float32


def working_precision(model: Any, dtype: torch.dtype, boundary: Boundary, device: torch.device) -> Precision:
    precision = precision_of(boundary.autocast or dtype)
    layers = [layer for module in modules_of(model).values() for layer in module.modules()]
    convolutions = any(isinstance(layer, CUDNN_LAYERS) for layer in layers)
    return TF32 if precision is FLOAT32 and uses_tf32(device, convolutions) else precision


def run_golden(
    make: Callable[[], Any],
    run: Callable[[Any], T],
    targets: Sequence[str],
    boundary: Boundary,
    dtype: torch.dtype,
    device: torch.device,
    *,
    piped: bool,
) -> tuple[T | None, str | None]:
    """`run(make())` in golden precision, and a note where that was not plain sailing.

    `dtype` is the working dtype. With `piped`, results are cast back, since a pipeline goes on with them.
    """
    reasons = []
    for way in _Way if piped else (_Way.THROUGHOUT, _Way.BY_OPERATOR):
        model = make()
        if model is None:
            return None, "no golden: the declaration's `golden` returned None"
        own = working_dtype(model, targets, torch.empty(1, dtype=dtype))
        high = torch.float32 if dtype.itemsize < 4 and own != torch.float64 else torch.float64
        try:
            with _cast_up(model, targets, boundary, dtype, high, device, way, piped=piped):
                result = run(model)
        except Exception as error:
            reasons.append(first_line(error))
        else:
            return result, f"golden was cast up {way.value}, after {reasons[0]}" if reasons else None
        del model
        release_memory()
    return None, f"no golden: {reasons[-1]}"


@contextmanager
def _cast_up(
    model: Any,
    targets: Sequence[str],
    boundary: Boundary,
    dtype: torch.dtype,
    high: torch.dtype,
    device: torch.device,
    way: _Way,
    *,
    piped: bool,
) -> Iterator[None]:
    made: Counter[str] = Counter()

    def cast(target: str, method: Call, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        known = boundary.calls.get(target) or [CallDtypes()]
        eager = known[min(made[target], len(known) - 1)]
        made[target] += 1
        with (
            _wide_arguments((args, kwargs), eager, high, piped=piped) as (wide_args, wide_kwargs),
            torch.autocast(device.type, enabled=False),
            _empty_rows_as_in(boundary.autocast or dtype) if way is not _Way.BY_OPERATOR else nullcontext(),
            _wide_weights(locate(model, target)[0], high) if way is _Way.IN_EACH_CALL else nullcontext(),
            _Widening(high) if way is _Way.BY_OPERATOR else nullcontext(),
            _WideConvolutions(high) if way is _Way.BY_OPERATOR else nullcontext(),
        ):
            result = method(*wide_args, **wide_kwargs)
        # A copy, since the model may keep what it returns, and must keep it wide.
        return map_tensors(_rounding_to(eager.returned, result), result) if piped else result

    with ExitStack() as stack:
        for target in targets if way is _Way.THROUGHOUT else ():
            stack.enter_context(_wide_weights(locate(model, target)[0], high))
        for module in (each for root in modules_of(model).values() for each in root.modules()):
            if isinstance(module, DistributedDataParallel):  # its buckets have the dtype that the weights had
                module.__setstate__(module.__getstate__())
        with without_tf32(), intercept_targets(model, targets, cast):
            yield


def _empty_rows_as_in(dtype: torch.dtype) -> AbstractContextManager[object]:
    """Attention is undefined for a query that may see no key, as in padding, and each kernel answers in its own way.

    cuDNN's takes only 16 bits, so golden would have another, and differ from eager by far more than rounding.
    """
    attention = torch.nn.functional.scaled_dot_product_attention

    def like_eager(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        wide = attention(query, key, value, attn_mask, *args, **kwargs)
        if type(attn_mask) is not Tensor or (args[0] if args else kwargs.get("dropout_p")):
            return wide
        is_bias = attn_mask.is_floating_point()
        empty = (attn_mask.isneginf() if is_bias else ~attn_mask).all(-1, keepdim=True)
        if not empty.any():
            return wide
        mask = attn_mask.to(dtype) if is_bias else attn_mask
        narrow = attention(query.to(dtype), key.to(dtype), value.to(dtype), mask, *args, **kwargs)
        return torch.empty_like(wide).copy_(torch.where(empty, narrow.to(wide.dtype), wide))

    return (
        patch("torch.nn.functional.scaled_dot_product_attention", like_eager) if dtype.itemsize == 2 else nullcontext()
    )


@contextmanager
def _wide_arguments(arguments: Any, eager: CallDtypes, high: torch.dtype, *, piped: bool) -> Iterator[Any]:
    """Cast up in place and back afterwards, so that the caller sees what the call does to its cache or its list."""
    # A pipeline that asks the model for its dtype has not rounded the arguments as eager's did.
    rounded = _rounding_to(eager.given, arguments)
    copies: dict[int, tuple[Tensor, Tensor, int]] = {}

    def up(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            wide = _widen(rounded(tensor), high)
            copies[id(tensor)] = (tensor, wide, version_of(wide))
        return copies[id(tensor)][1]

    widened = replace_tensors(up, arguments)
    try:
        yield widened
    finally:
        originals = {}
        for tensor, wide, version in copies.values():
            originals[id(wide)] = tensor
            if wide is not tensor and version_of(wide) != version:
                tensor.detach().copy_(wide.detach())
        restored = replace_tensors(lambda tensor: originals.get(id(tensor), tensor), widened)
        if piped:
            replace_tensors(_rounding_to(eager.left, restored), restored)


def _rounding_to(dtypes: Dtypes, tree: Any) -> Callable[[Tensor], Tensor]:
    """Gives each floating-point tensor of `tree` the dtype that eager's had at the same path."""
    wanted = {id(tensor): dtypes.get(path) for path, tensor in tensors_in(tree).items() if tensor.is_floating_point()}

    def rounded(tensor: Tensor) -> Tensor:
        dtype = wanted.get(id(tensor))
        return tensor.to(dtype) if dtype and dtype.is_floating_point else tensor

    return rounded


class _Widening(TorchDispatchMode):
    """Casts each operator's operands up as it runs.

    The weights stay as they are, so this needs little memory, and it overrides a dtype that the model hard-codes.
    """

    def __init__(self, high: torch.dtype) -> None:
        super().__init__()
        self.high = high

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize < self.high.itemsize:
                return self.high
            return _widen(value, self.high) if isinstance(value, Tensor) else value

        if not func.is_view and not writes_in_place(func):
            args, kwargs = pytree.tree_map(widen, (args, kwargs))
        return func(*args, **(kwargs or {}))


class _WideConvolutions(torch.overrides.TorchFunctionMode):
    """They refuse a narrow bias before any operator is reached."""

    def __init__(self, high: torch.dtype) -> None:
        super().__init__()
        self.high = high

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in CONVOLUTIONS:
            args, kwargs = pytree.tree_map_only(Tensor, lambda each: _widen(each, self.high), (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextmanager
def _wide_weights(owner: Any, high: torch.dtype) -> Iterator[None]:
    """They are cast back afterwards, which is exact, since a cached loader hands out the same model again."""
    roots = modules_of(owner).values()
    for root in roots:
        if any(map(is_distributed, root.parameters())):  # a shard's dtype is also noted beside it
            root.to(high)
    holders = [vars(module) for root in roots for module in root.modules()]
    narrow = {
        path: tensor.dtype
        for path, tensor in _held(holders).items()
        if tensor.is_floating_point() and tensor.itemsize < high.itemsize
    }
    try:
        for path, tensor in _held(holders).items():
            if path in narrow:
                tensor.data = tensor.data.to(high)
        yield
    finally:
        for path, tensor in _held(holders).items():  # a call may have put another tensor in a buffer's place
            if path in narrow:
                with suppress(torch.OutOfMemoryError):
                    tensor.data = tensor.data.to(narrow[path])


def _held(holders: Sequence[Mapping[str, object]]) -> dict[str, Tensor]:
    """The modules' weights, and the tensors in their other attributes, such as a static cache."""
    found: dict[str, Tensor] = {}
    seen: set[int] = set()
    for index, attributes in enumerate(holders):
        for name, value in attributes.items():
            if id(value) not in seen:  # hundreds of layers may share one large configuration
                seen.add(id(value))
                found |= tensors_in(value, f"{index}.{name}")
    return found


def _widen(tensor: Tensor, high: torch.dtype) -> Tensor:
    return tensor.to(high) if tensor.is_floating_point() and tensor.itemsize < high.itemsize else tensor


def _dtypes(tree: Any) -> Dtypes:
    return {path: tensor.dtype for path, tensor in tensors_in(tree).items()}
