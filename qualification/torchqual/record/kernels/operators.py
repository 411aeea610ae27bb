"""How each operator may round."""

import functools
import math
import operator
import re
from enum import Enum, auto
from typing import Any

import torch

from torchqual._compat.kernels.maps import Step
from torchqual._compat.kernels.steps import UNKNOWN
from torchqual._compat.tensors import is_operator, writes_in_place

NAMES = {"torch": torch, "operator": operator, "math": math, "inf": math.inf, "nan": math.nan}
"""What a step's source may name, beside other steps."""
MATMULS = ("mm", "addmm", "bmm", "baddbmm")


class Role(Enum):
    MOVES = auto()
    """It only copies numbers, or works on integers."""
    CHOOSES = auto()
    """Its result is exact for given operands, but may jump or repeat with their last bit."""
    RANKS = auto()
    """It chooses by order, and may break an exact tie either way."""
    POINTWISE = auto()
    ACCUMULATES = auto()
    """A sum, a product of matrices, and whatever else is not known to be better."""
    OPAQUE = auto()
    """It cannot be run again: it draws random numbers, talks to other processes, or was not written down."""


_MOVES = """alias as_strided_scatter cat clone constant_pad_nd convert_element_type copy device_put diagonal_scatter
    empty empty_like empty_permuted empty_strided flip getitem inductor_force_stride_order lift_fresh_copy neg reshape
    rev select_scatter slice_scatter tensor where _to_copy"""
_CHOOSES = """abs amax amin bucketize ceil clamp clamp_max clamp_min embedding eq expand floor gather ge gt index
    index_select isinf isnan le lt maximum minimum ne relu repeat round searchsorted sign signbit trunc _unsafe_index
    _unsafe_masked_index"""
_RANKS = """adaptive_max_pool2d argmax argmin argsort cummax cummin kthvalue max max_pool2d_with_indices
    max_pool3d_with_indices median min sort topk _low_memory_max_pool_with_offsets"""
_POINTWISE = "floor_divide fma full full_like scalar_tensor"
_ROLES = {
    name: role
    for names, role in (
        (_MOVES, Role.MOVES),
        (_CHOOSES, Role.CHOOSES),
        (_RANKS, Role.RANKS),
        (_POINTWISE, Role.POINTWISE),
    )
    for name in names.split()
}
_APPROXIMATED = re.compile(r"a?(sin|cos|tan)h?|erfc?|expm1|log(2|10|1p)?|sigmoid|lgamma|digamma")
_PRODUCT = re.compile(r"mm|conv(?!ert)|attention|linear|dot|mv|rnn")
_SCRATCH = re.compile(r"(attention(_for_cpu)?|embedding_bag(_forward_only)?|_rnn(_layer)?|ctc_loss)$")
_REPEATABLE_HIGHER_ORDER = re.compile(r"flex_attention(_backward)?|auto_functionalized(_v2)?|out_dtype")


def name_of(step: Step) -> str:
    """`mm` for `torch.ops.aten.mm.default`."""
    parts = step.operator.split(".")
    return parts[3] if step.operator.startswith("torch.ops.") else parts[-1]


@functools.cache
def function_of(name: str) -> Any:
    return eval(name, dict(NAMES))


def is_torchs_own(step: Step) -> bool:
    """Another library's kernel may read fp32 as 16 bits without a word."""
    return not step.operator.startswith("torch.ops.") or step.operator.split(".")[2] in ("aten", "prims")


def role_of(step: Step) -> Role:
    if step.operator == UNKNOWN:
        return Role.OPAQUE
    name, function = name_of(step), function_of(step.operator)
    if not step.operator.startswith("torch.ops."):
        return Role.MOVES
    if not is_operator(function):
        return Role.ACCUMULATES if _REPEATABLE_HIGHER_ORDER.fullmatch(name) else Role.OPAQUE
    # Attention is marked as random whatever its dropout, which only its arguments show.
    random = torch.Tag.nondeterministic_seeded in function.tags and not _PRODUCT.search(name)
    if (
        random
        or writes_in_place(function)
        or re.search(r"c10d|inductor_(seed|lookup_seed|rand)|rngprims", step.operator)
    ):
        return Role.OPAQUE
    if not is_torchs_own(step):
        return Role.ACCUMULATES
    if _ROLES.get(name) is Role.MOVES and is_fp8(dtype_of(step)) and "conv" in name:
        return Role.CHOOSES
    if name in _ROLES:
        return _ROLES[name]
    if function.is_view:
        return Role.MOVES
    return Role.POINTWISE if torch.Tag.pointwise in function.tags else Role.ACCUMULATES


def is_approximated(step: Step) -> bool:
    """A kernel may compute it only to the last place of 1."""
    return bool(_APPROXIMATED.fullmatch(name_of(step)))


def is_product(step: Step) -> bool:
    """A matrix product of some kind, which may run on tensor cores."""
    return step.operator.startswith("torch.ops.") and bool(_PRODUCT.search(name_of(step)))


def factors_of(step: Step) -> list[str]:
    """The two operands that a matmul or a convolution multiplies."""
    if name_of(step) in ("addmm", "baddbmm"):
        return step.reads[1:]
    return step.reads[:2] if name_of(step) in (*MATMULS, "convolution") else []


def leaves_scratch(step: Step) -> bool:
    """Whether its results after the first are only for its own backward pass, and partly undefined."""
    return bool(_SCRATCH.search(name_of(step)))


def dtype_of(step: Step) -> torch.dtype | None:
    return getattr(torch, step.dtype) if step.dtype else None


def is_fp8(dtype: torch.dtype | None) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1


def is_narrow(dtype: torch.dtype | None) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize < 4
