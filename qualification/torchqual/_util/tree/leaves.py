"""Values that have no parts, and what stands for them in a flat tree."""

import datetime
import decimal
import enum
import fractions
import itertools
import logging
import random
import threading
import uuid
import weakref
from dataclasses import dataclass, field
from pathlib import PurePath
from types import EllipsisType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Branch:
    """Stands for a container, so that two trees with equal leaves but other containers differ."""

    kind: str


@dataclass(frozen=True)
class Unopened:
    """Stands for a value whose contents were not seen.

    Two of one kind are `==`, so that an argument of this sort does not seem to change. `compare` does not pass them.
    """

    kind: str
    reason: str = field(default="cannot be opened", compare=False, repr=False)
    digest: str | None = field(default=None, compare=False, repr=False)
    """Of its pickled state. Equal digests prove equal values, and different ones prove nothing."""


EXACT = (type(None), bool, int, str, bytes)
# The repr of each of these says all that there is to say.
PRINTABLE = (
    *(type, range, EllipsisType, itertools.count, PurePath, uuid.UUID, decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.time, datetime.timedelta, np.dtype, np.datetime64, np.timedelta64, np.character),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo),
)
# Tools that a cache or a scheduler may carry. They are no part of a result, and their state differs from run to run.
TOOLS = (
    *(random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, torch.Generator),
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread),
    *(torch.Stream, torch.Event, torch.cuda.Stream, torch.cuda.Event, logging.Logger, weakref.ref),
)
_WITHOUT_PARTS = (Tensor, Branch, Unopened, bytearray, enum.Enum, ModuleType, *PRINTABLE, *TOOLS)


def is_leaf(node: Any) -> bool:
    return type(node) in EXACT or isinstance(node, _WITHOUT_PARTS) or is_numeric(node)


def plain_value(leaf: Any) -> object:
    """For a leaf that is no tensor and not numeric: something that can be pickled, hashed and compared with `==`."""
    if type(leaf) in EXACT or isinstance(leaf, Branch | Unopened):
        return leaf
    if isinstance(leaf, bytearray):
        return bytes(leaf)
    if isinstance(leaf, enum.Enum):
        return f"{kind_of(leaf)}.{leaf.name or leaf.value}"
    if isinstance(leaf, ModuleType):
        return Branch(f"module {leaf.__name__}")
    return Branch(kind_of(leaf)) if isinstance(leaf, TOOLS) else repr(leaf)


def is_numeric(node: Any) -> bool:
    """Whether `as_tensor` takes it."""
    if isinstance(node, np.ndarray | np.generic):
        return node.dtype.kind in "biufc"
    if type(node) is list and node:
        if type(node[0]) is int:
            return all(type(item) is int and -(2**63) <= item < 2**63 for item in node)
        return all(type(item) is float for item in node)
    return isinstance(node, float | complex) or hasattr(type(node), "__array_interface__")  # the latter: PIL images


def as_tensor(node: Any) -> Tensor:
    array = np.asarray(node)
    dtype = array.dtype.newbyteorder("=")
    if dtype in (np.longdouble, np.clongdouble):
        dtype = np.dtype(complex if dtype.kind == "c" else float)
    # torch cannot view read-only, reversed or byte-swapped arrays.
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def kind_of(node: Any) -> str:
    return type(node).__name__.removeprefix("immutable_")  # torch.fx's stand-ins for list and dict
