"""What a user declares, and the mistakes that show before anything runs."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from types import UnionType
from typing import TYPE_CHECKING, Any

import torch

from torchqual._util.errors import DeclarationError
from torchqual.comparison import Bounds
from torchqual.comparison.metrics import Metric, checked_metrics
from torchqual.declare.space import Sweep
from torchqual.declare.target import entry
from torchqual.declare.variant import Example, Variant
from torchqual.findings import Phase

CARRIERS = (Phase.FOLDER.value, Phase.ARTIFACTS.value)
MOST_RANKS = 64
_MEMBER_TYPES: dict[str, type | UnionType] = {
    "variants": Mapping,
    "bounds": Bounds,
    "metrics": Metric,
    "target": str | tuple,
    "replay": bool,
    "gradients": bool,
    "kernels": bool,
    "ranks": int,
    "sweep": Sweep,
    "min_speedup": Real,
    "max_warm_start_s": Real,
    "carried_caches": Collection,
}


class Declaration:
    """A model, its inputs and its variants. docs/qualify.md describes each member."""

    variants: Mapping[str, Callable[[Any, Example], Any]] | None = None
    bounds: Bounds | None = None
    metrics: Sequence[Metric] = ()
    target: str | tuple[str, ...] = "forward"
    replay: bool = False
    gradients: bool = False
    kernels: bool | None = None
    ranks: int | None = None
    sweep: Sweep | None = None
    min_speedup: float | None = None
    max_warm_start_s: float | None = None
    carried_caches: tuple[str, ...] = ()
    options: dict[str, Any]

    def model(self, device: torch.device) -> Any:
        """A new eager model on `device`, with the same weights every time."""
        raise DeclarationError(f"{type(self).__name__} has no model; add `def model(self, device)` that returns it")

    def inputs(self, device: torch.device) -> Iterable[Any]:
        """The calls, in order: each a tuple of arguments, a dict of keyword arguments, or one tensor."""
        raise DeclarationError(
            f"{type(self).__name__} has no inputs; add `def inputs(self, device)` with a list of them"
        )

    if TYPE_CHECKING:  # overrides take the model's own arguments
        run: Callable[..., Any]
    else:

        def run(self, model, /, *args, **kwargs):
            """The real pipeline around the model. By default one call of the target, or with a tuple, of the model."""
            return (entry(model, self.target) if isinstance(self.target, str) else model)(*args, **kwargs)

    def rejected(self, device: torch.device) -> Iterable[Any]:
        """Calls on which eager raises, and so must each variant. They have the form of `inputs`."""
        return ()

    def reset(self, model: Any) -> None:
        """Clear the model's state, before each further pass over the inputs."""

    def golden(self, device: torch.device) -> Any:
        """The model that is cast up to give golden, or None for no golden."""
        return self.model(device)


def check_declaration(declared: type[Declaration], name: str) -> Variant:
    """The variant `name`, once everything that can be checked without running it is in order."""
    if not isinstance(declared.variants, Mapping) or not declared.variants:
        raise DeclarationError(f'`variants` is {declared.variants!r}; give a dict such as {{"jit": inductor()}}')
    for member, valid, wanted in (
        ("bounds", isinstance(declared.bounds, Bounds | None), "a Bounds, such as Bounds(mean=0.002)"),
        ("target", _are_targets(declared.target), 'a name, such as "decode", or a tuple of different ones'),
        ("replay", not declared.replay or isinstance(declared.target, str), "False where `target` is a tuple"),
        ("kernels", isinstance(declared.kernels, bool | None), "True or False"),
        ("ranks", declared.ranks is None or _is_rank_count(declared.ranks), f"a whole number from 1 to {MOST_RANKS}"),
        ("sweep", isinstance(declared.sweep, Sweep | None), "a Sweep"),
        ("min_speedup", _is_budget(declared.min_speedup), "a positive number"),
        ("max_warm_start_s", _is_budget(declared.max_warm_start_s), "a positive number"),
        ("carried_caches", _are_carriers(declared.carried_caches), f"a tuple from {CARRIERS}"),
    ):
        if not valid:
            raise DeclarationError(f"`{member}` is {getattr(declared, member)!r}; give {wanted}")
    checked_metrics(declared.metrics or ())
    build = {str(key): value for key, value in declared.variants.items()}[name]
    form = "give a recipe such as inductor(), or a function (model, example) that returns the compiled model"
    if not callable(build):
        raise DeclarationError(f"variant {name!r} is {build!r}, which is not callable; {form}")
    if inspect.isfunction(build) and build.__module__.startswith("torchqual.recipes."):
        raise DeclarationError(f"variant {name!r}: call the recipe: {build.__name__}(), not {build.__name__}")
    try:
        inspect.signature(build).bind("model", "example")
    except (TypeError, ValueError) as error:
        raise DeclarationError(f"variant {name!r} cannot be called with (model, example): {error}; {form}") from None
    return build if isinstance(build, Variant) else Variant(build)


def _are_targets(value: Any) -> bool:
    names = value if isinstance(value, tuple) else (value,)
    return all(isinstance(each, str) for each in names) and 0 < len(names) == len(set(names))


def _is_rank_count(value: Any) -> bool:
    return type(value) is int and 1 <= value <= MOST_RANKS


def _are_carriers(value: Any) -> bool:
    return isinstance(value, Collection) and all(each in CARRIERS for each in value)


def _is_budget(value: Any) -> bool:
    return value is None or (isinstance(value, Real) and 0 < float(value) < float("inf"))


def misspelt_members(declared: type[Declaration]) -> Iterator[tuple[str, str]]:
    """Attributes that would do nothing, and look like a member that their class does not set."""
    for owner in declared.__mro__:
        for name, value in vars(owner).items():
            if hasattr(Declaration, name) or name.startswith("_"):
                continue
            for member in difflib.get_close_matches(name.lower(), _MEMBER_TYPES, cutoff=0.8):
                # A constant such as BOUNDS may be meant for the variants beside it.
                sample = value[0] if member == "metrics" and isinstance(value, list | tuple) and value else value
                if vars(owner).get(member) is None and isinstance(sample, _MEMBER_TYPES[member]) and not name.isupper():
                    yield name, member
