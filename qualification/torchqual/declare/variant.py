"""What a variant is given, and what it may declare."""

import functools
import itertools
import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from torchqual._util import tree
from torchqual._util.errors import DeclarationError
from torchqual.comparison import Bounds
from torchqual.comparison.metrics import Budget, split_budget
from torchqual.declare.target import Call, as_model, intercept, locate, never_called, targets_of


@dataclass(frozen=True)
class Store:
    """Remembers one variant's packages within one run, so that a later process loads them without exporting."""

    folder: Path
    _count: Iterator[int] = field(default_factory=itertools.count)

    def next_slot(self) -> Path:
        """Builds happen in the same order in every process, so their position names them."""
        return self.folder / f"package-{next(self._count)}.path"

    def ship_after_pass(self, built: Path, path: str | os.PathLike[str]) -> None:
        """Note that `built` is to be copied to `path`, if the variant qualifies."""
        wanted = self.shipments() | {Path(path).resolve(): built.resolve()}
        (self.folder / "shipments").write_bytes(pickle.dumps(wanted))

    def shipments(self) -> dict[Path, Path]:
        """What was built, by the path that it is to be copied to."""
        file = self.folder / "shipments"
        return pickle.loads(file.read_bytes()) if file.exists() else {}


@dataclass(frozen=True)
class Example:
    """The first call that the pipeline makes on the model's `target`."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    target: str = "forward"
    autocast: torch.dtype | None = None
    store: Store | None = None
    parts: Mapping[str, "Example"] = field(default_factory=dict)
    """Where the class has several targets: the first call of each, by name. This one is then the first target's."""
    one_of_several: bool = False
    """Whether the same recipe is applied to other parts too."""

    @property
    def device(self) -> torch.device:
        devices = [tensor.device for tensor in tree.tensors_in((self.args, self.kwargs)).values()]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class _Captured(BaseException):
    """Ends the pipeline. Not an Exception, so that its own handlers let it through."""


def capture(model: Any, pipeline: Callable[[Any], Any], target: str | tuple[str, ...] = "forward") -> Example:
    """Run `pipeline(model)` up to its first call of the target, and return that call. The target never runs.

    Of several targets, all but the one that is reached last do run.
    """
    model, targets = as_model(model, target), targets_of(target)
    seen: dict[str, Example] = {}

    def stop(name: str, method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = Example(args, kwargs).device.type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if name not in seen:
            with torch.inference_mode(False):
                seen[name] = Example(*tree.clone((args, kwargs)), target=name, autocast=autocast)
        if len(seen) == len(targets):
            raise _Captured
        return method(*args, **kwargs)

    with ExitStack() as stack, suppress(_Captured):
        for name in targets:
            stack.enter_context(intercept(*locate(model, name), functools.partial(stop, name)))
        pipeline(model)
    if missed := [name for name in targets if name not in seen]:
        raise never_called(missed[0])
    return replace(seen[targets[0]], parts={name: seen[name] for name in targets} if len(targets) > 1 else {})


@dataclass(frozen=True)
class Hardware:
    """A device type, and for CUDA the least compute capability and memory."""

    device: str = "cuda"
    capability: tuple[int, int] | None = None
    memory_gib: float | None = None

    def lacking(self, device: torch.device) -> str | None:
        """Why `device` does not do, or None."""
        if device.type != self.device:
            return f"needs a {self.device} device; this run is on {device.type}"
        if device.type != "cuda":
            return None
        card = torch.cuda.get_device_properties(device)
        if self.capability and (card.major, card.minor) < self.capability:
            wanted = ".".join(map(str, self.capability))
            return f"needs compute capability {wanted}; {card.name} has {card.major}.{card.minor}"
        if self.memory_gib and card.total_memory < self.memory_gib * 2**30:
            return f"needs {self.memory_gib:g} GiB; {card.name} has {card.total_memory / 2**30:.0f} GiB"
        return None


class TargetStep(ABC):
    """A lossy step that has to know what will be compiled."""

    @abstractmethod
    def __call__(self, model: Any, targets: Sequence[str] = ("forward",)) -> Any: ...


def apply_step(step: Callable[[Any], Any] | None, model: Any, targets: Sequence[str]) -> Any:
    if isinstance(step, TargetStep):
        return step(model, targets)
    return step(model) if step else model


@dataclass(frozen=True)
class Lossy:
    """A step that gives up accuracy on purpose, `model -> model`, and how far it may move the eager outputs."""

    step: Callable[[Any], Any]
    budget: Budget
    """Bounds, a metric, or a list of these."""

    def __post_init__(self) -> None:
        split_budget(self.budget)
        if isinstance(self.budget, list):
            object.__setattr__(self, "budget", tuple(self.budget))


@dataclass(frozen=True)
class Variant:
    """A `build(model, example) -> stand-in`, with declarations. Calling it gives the model that ships."""

    build: Callable[[Any, Example], Any]
    _: KW_ONLY
    needs: Hardware | None = None
    reuses_outputs: bool = False
    """A later call may overwrite an earlier call's outputs, as CUDA graphs do."""
    lossy: Lossy | None = None
    bounds: Bounds | None = None
    """Replaces the class's bounds for this variant."""
    known_failure: str | None = None
    """Why it is expected to fail. It then does not fail the run, until it passes."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The compile options, for the report."""
    dynamic: bool = False
    """It builds a package that may have dynamic ranges, which are then swept."""
    external: bool = False
    """It runs on a runtime that torchqual cannot watch."""

    def __post_init__(self) -> None:
        if not callable(self.build):
            raise DeclarationError(f"Variant needs a callable (model, example) -> stand-in, not {self.build!r}")
        if not isinstance(self.needs, Hardware | None):
            raise DeclarationError(f"`needs` takes a Hardware, such as Hardware('cuda'), not {self.needs!r}")
        if isinstance(inner := self.build, Variant):
            # Wrapping a recipe adds to its declarations.
            for name, own in vars(self).items():
                if name == "build" or not own:
                    object.__setattr__(self, name, getattr(inner, name))

    @property
    def is_recipe(self) -> bool:
        """Whether its build is one of ours, which patch nothing that eager calls."""
        return (getattr(self.build, "__module__", None) or "").startswith("torchqual.recipes.")

    @property
    def step(self) -> Callable[[Any], Any] | None:
        return self.lossy.step if self.lossy else None

    def __call__(self, model: Any, example: Example) -> Any:
        model = apply_step(self.step, model, tuple(example.parts) or (example.target,))
        if not (self.is_recipe and example.parts):
            return self.build(model, example)
        for part in example.parts.values():
            model = self.build(model, replace(part, one_of_several=True))
        return model
