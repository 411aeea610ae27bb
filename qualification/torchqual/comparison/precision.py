"""What rounding can explain at each working precision. docs/rule.md gives the calibration."""

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Precision:
    name: str
    eps: float
    floor: float
    """Units in the last place that the mean error may always have."""
    bias_floor: float
    ceiling: float
    """Eager's relative RMS distance from golden, past which it is not rounding noise."""
    direct: tuple[float, float, float]
    """Without golden: mean, p99 and max of |candidate − eager|, over the output's RMS."""
    cancelling: float = 64
    """Units in the last place of its terms that the noise of a result which cancels may have."""


FLOAT64 = Precision("float64", 2**-52, 8, 8, 1e-9, (1e-11, 1e-10, 1e-9))
FLOAT32 = Precision("float32", 2**-23, 8, 8, 1e-3, (2e-5, 1e-4, 1e-3))
# Bare fp32 tensors do not say whether TF32 made them, so its noise is believed where eager shows it.
FLOAT32_OR_TF32 = Precision("float32", 2**-23, 8, 8, 5e-3, (2e-4, 2.5e-3, 1e-2))
TF32 = Precision("tf32", 2**-10, 1, 0.1, 1e-2, (5e-3, 2.5e-2, 0.1))
# An fp32 output of a 16-bit model, where eager shows that no 16-bit rounding reaches it. Its golden is only fp32.
FLOAT32_AMONG_16 = Precision("float32", 2**-23, 256, 256, 1e-3, FLOAT32.direct)
FLOAT16 = Precision("float16", 2**-10, 1, 0.5, 0.1, (5e-3, 2.5e-2, 0.1))
BFLOAT16 = Precision("bfloat16", 2**-7, 1, 0.5, 0.1, (0.05, 0.2, 0.6))
FLOAT8 = Precision("float8", 2**-3, 0.5, 0.25, 0.1, (0.1, 0.5, 1.0))

LONG_SUM = 16
FLIPPED_THROUGHOUT = 2.0
"""Two unrelated tensors of one size are √2 of it apart."""

_BY_DTYPE = {torch.float64: FLOAT64, torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


def for_long_sums(precision: Precision) -> Precision:
    """Eager may add thousands of terms pairwise or in fp64, and a kernel one by one. 16-bit sums are kept in fp32."""
    if precision.eps > FLOAT32.eps:
        return precision
    return replace(precision, floor=LONG_SUM * precision.floor, bias_floor=LONG_SUM * precision.bias_floor)


def for_flipped_ties(precision: Precision) -> Precision:
    """For gradients, whose noise flips can take over the ceiling. In 16 bits it can be as large as they are."""
    if precision.eps > FLOAT32.eps:
        return replace(precision, ceiling=FLIPPED_THROUGHOUT)
    return replace(precision, ceiling=BFLOAT16.ceiling, cancelling=precision.ceiling / precision.eps)


def for_averages(precision: Precision) -> Precision:
    """For an fp32 number of a 16-bit model, such as a loss, whose rounding may have averaged away.

    One sample of its noise can be small by luck, so this floor is only for those who take more.
    """
    if precision not in (FLOAT16, BFLOAT16):
        return precision
    floor = FLOAT32_AMONG_16.floor * FLOAT32.eps / precision.eps
    return replace(precision, floor=floor, bias_floor=floor)


def for_quantised_activations(precision: Precision) -> Precision:
    """A last bit can send an activation to the next step of its grid, so far more noise counts as rounding.

    The floors stay, so an output that the quantised layers do not reach is judged as tightly as before.
    """
    name = f"{precision.name} with quantised activations"
    return replace(precision, name=name, ceiling=BFLOAT16.ceiling, direct=BFLOAT16.direct)


def precision_of(dtype: torch.dtype) -> Precision:
    return _BY_DTYPE.get(dtype, FLOAT8)


def effective_precision(output: torch.dtype, working: Precision | torch.dtype | None, *, exact: bool) -> Precision:
    """The coarser of the output's precision and the one it was computed in. `exact` outputs match golden in eager."""
    own = precision_of(output)
    if working is None:
        return FLOAT32_OR_TF32 if own is FLOAT32 else own
    working = precision_of(working) if isinstance(working, torch.dtype) else working
    if exact and own is FLOAT32 and working in (FLOAT16, BFLOAT16):
        return FLOAT32_AMONG_16
    return working if working.eps >= own.eps else own


def least_step(dtype: torch.dtype) -> float:
    """fp16 and fp8 reach their subnormals in ordinary use; kernels may flush those of wider types to zero."""
    info = torch.finfo(dtype)
    return info.tiny * info.eps if info.tiny > 1e-10 else info.tiny
