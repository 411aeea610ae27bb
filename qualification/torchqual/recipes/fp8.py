"""The `fp8` recipe: torchao's FP8 weights and dynamic FP8 activations, under any other recipe."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import nn

from torchqual._compat.tensors import is_convolution
from torchqual._util.errors import DeclarationError
from torchqual.comparison import Bounds
from torchqual.declare.target import modules_of
from torchqual.declare.variant import Example, Hardware, Lossy, Variant
from torchqual.recipes.inductor import default_options

Granularity = Literal["row", "tensor"]

HARDWARE = Hardware("cuda", capability=(8, 9))
BUDGET = Bounds(relative_rms=0.1)

# A scale is the greatest magnitude over 448, in the input's dtype, and dividing zeros by a scale of zero gives NaN.
LEAST_MAGNITUDE = 1e-12
LEAST_MAGNITUDE_IN_FLOAT16 = 448 * 2.0**-24

# One scale for a tensor of dynamic size stalls Inductor in a split amax kernel.
UNSPLIT = {"split_reductions": False}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fp8Report:
    """Which layers now compute in FP8, and why each other linear or convolution layer does not."""

    quantized: tuple[str, ...]
    left_alone: dict[str, str]

    def __str__(self) -> str:
        total = len(self.quantized) + len(self.left_alone)
        rest = "; ".join(f"{name} ({reason})" for name, reason in self.left_alone.items())
        return f"FP8 in {len(self.quantized)} of {total} layers" + (f". Left alone: {rest}" if rest else "")


def fp8(
    variant: Variant | Callable[[Any, Example], Any],
    *,
    granularity: Granularity = "row",
    skip: Sequence[str] = (),
    budget: Bounds = BUDGET,
) -> Variant:
    """`quantize_fp8(model)`, then `variant`. `budget` is how far quantising alone may move the outputs."""
    _check_arguments(granularity, skip)
    inner = Variant(variant)
    if inner.lossy:
        raise DeclarationError("fp8 cannot wrap a variant that has a lossy step already")
    if granularity == "tensor" and _splits_dynamic_reductions(inner):
        build = functools.partial(_build_unsplit, inner.build)
        inner = replace(inner, build=build, settings={**inner.settings, **UNSPLIT})
    return Variant(
        inner,
        needs=_both(inner.needs),
        lossy=Lossy(_step(granularity, tuple(skip)), budget),
        settings={**inner.settings, "fp8": f"per {granularity}", **({"fp8_skip": list(skip)} if skip else {})},
    )


def quantize_fp8(model: Any, *, granularity: Granularity = "row", skip: Sequence[str] = ()) -> Fp8Report:
    """Quantise the linear layers of `model` in place. `skip` holds glob patterns of layer names to leave alone.

    The report is logged, and kept as `model.fp8_report`.
    """
    _check_arguments(granularity, skip)
    try:
        from torchao import quantization as ao
        from torchao.quantization.quantize_.common import KernelPreference
    except ImportError as error:
        raise ImportError("fp8 needs torchao: pip install 'torchao>=0.17'") from error

    roots = modules_of(model)
    modules = {prefix + name: each for prefix, root in roots.items() for name, each in root.named_modules()}
    layers = {name: each for name, each in modules.items() if isinstance(each, nn.Linear) or is_convolution(each)}
    if unused := [pattern for pattern in skip if not any(fnmatchcase(name, pattern) for name in layers)]:
        raise DeclarationError(f"skip={unused[0]!r} matches no layer; their names are like {list(layers)[:3]}")
    owners = Counter(id(weight) for each in set(modules.values()) for weight in each.parameters(recurse=False))
    reasons = {name: _obstacle(name, layer, granularity, skip, owners) for name, layer in layers.items()}
    chosen = {name: layers[name] for name, reason in reasons.items() if reason is None}
    report = Fp8Report(tuple(chosen), {name: reason for name, reason in reasons.items() if reason})
    if not chosen:
        raise DeclarationError(f"fp8 found nothing to quantise in {type(model).__name__}. {report}")
    for name, layer in chosen.items():
        if lacking := HARDWARE.lacking(layer.weight.device):
            raise DeclarationError(f"fp8 {lacking} (layer {name!r}); move the model there before quantising it")

    config = ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=ao.PerRow() if granularity == "row" else ao.PerTensor(),
        # By default torchao changes Inductor's settings and the matmul precision for the whole process,
        set_inductor_config=False,
        # and picks third-party kernels where they are installed, which a package would then need too.
        kernel_preference=KernelPreference.TORCH,
    )
    for name, layer in chosen.items():
        if not isinstance(layer.weight, ao.Float8Tensor):
            ao.quantize_(layer, config)
            vars(layer).pop("extra_repr", None)  # torchao's replacement cannot be pickled
        if not isinstance(layer.weight, ao.Float8Tensor):
            raise DeclarationError(f"torchao did not quantise {name}; add it to `skip`")
        _keep_scales_above_zero(layer.weight)
    model.fp8_report = report
    log.info("%s: %s", type(model).__name__, report)
    return report


def _keep_scales_above_zero(weight: Any) -> None:
    """For the weight's own rows of zeros, and for those that activations will bring."""
    zeros = weight.scale == 0
    weight.qdata.view(torch.uint8).masked_fill_(zeros, 0)
    weight.scale.masked_fill_(zeros, 1)
    if weight.act_quant_kwargs is not None:
        # A float32 layer gets float16 activations under autocast.
        least = LEAST_MAGNITUDE if weight.dtype == torch.bfloat16 else LEAST_MAGNITUDE_IN_FLOAT16
        weight.act_quant_kwargs = replace(weight.act_quant_kwargs, hp_value_lb=least)


def _build_unsplit(build: Callable[[Any, Example], Any], model: Any, example: Example) -> Any:
    with default_options(UNSPLIT):
        return build(model, example)


@functools.cache  # variants with the same step share their eager results
def _step(granularity: Granularity, skip: tuple[str, ...]) -> Callable[[Any], Any]:
    def step(model: Any) -> Any:
        quantize_fp8(model, granularity=granularity, skip=skip)
        return model

    return step


def _obstacle(name: str, layer: Any, granularity: str, skip: Sequence[str], owners: Counter[int]) -> str | None:
    if any(fnmatchcase(name, pattern) for pattern in skip):
        return "skipped"
    if not isinstance(layer, nn.Linear):
        return "not a linear layer"
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "its owner reads the weight directly"
    if not isinstance(layer.weight, nn.Parameter):
        return "its weight is computed"
    if owners[id(layer.weight)] > 1:
        return "its weight is tied to another layer's"
    if any(size % 16 for size in layer.weight.shape):
        return f"{layer.weight.shape[1]} by {layer.weight.shape[0]} features are not multiples of 16"
    if granularity == "row" and layer.weight.dtype != torch.bfloat16:
        return f"per-row scaling needs bfloat16, not {str(layer.weight.dtype).removeprefix('torch.')}"
    return None


def _check_arguments(granularity: str, skip: Sequence[str]) -> None:
    if granularity not in ("row", "tensor"):
        raise DeclarationError(f"granularity={granularity!r}: give 'row' or 'tensor'")
    if isinstance(skip, str):
        raise DeclarationError(f"skip takes a list of patterns: write skip=[{skip!r}]")


def _splits_dynamic_reductions(variant: Variant) -> bool:
    settings = {**variant.settings, **(variant.settings.get("options") or {})}
    dynamic = settings.get("dynamic") or (variant.dynamic and settings.get("recipe") != "package")
    return bool(dynamic) and "split_reductions" not in settings


def _both(needs: Hardware | None) -> Hardware:
    if needs is None:
        return HARDWARE
    if needs.device != HARDWARE.device:
        raise DeclarationError(f"fp8 needs a {HARDWARE.device} device, and the variant inside needs {needs.device}")
    return Hardware(needs.device, max(needs.capability or (0, 0), HARDWARE.capability or (0, 0)), needs.memory_gib)
