"""What to compile and how, checked once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchqual._compat.checkpoint import whole_block_cuda_graphs_fail
from torchqual._util.errors import DeclarationError
from torchqual.recipes.regions.diagnostics import Event

# The Inductor options that `regions` sets, and what to use in their place.
_OWN_OPTIONS = {
    "emulate_precision_casts": "it is always on",
    "triton.cudagraphs": "use cuda_graphs=",
    "eager_numerics.division_rounding": "use eager_division=",
}


@dataclass(frozen=True)
class Plan:
    blocks: tuple[str, ...]
    scope: str
    feed_forward: str
    cuda_graphs: bool
    eager_division: bool
    dynamic: tuple[str, ...]
    bookkeeping: tuple[str, ...]
    recompile_limit: int | None
    on_limit: str
    on_event: Callable[[Event], None] | None
    backend: str | Callable[..., Any]
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not self.blocks:
            raise DeclarationError("regions: name the blocks, such as regions('blocks')")
        for name, allowed in (("scope", ("block", "feed_forward")), ("on_limit", ("raise", "eager"))):
            if (value := getattr(self, name)) not in allowed:
                raise DeclarationError(f"regions({name}={value!r}): give {allowed[0]!r} or {allowed[1]!r}")
        for name in ("cuda_graphs", "eager_division"):
            if not isinstance(value := getattr(self, name), bool):
                raise DeclarationError(f"regions({name}={value!r}): give True or False")
        if (limit := self.recompile_limit) is not None and (type(limit) is not int or limit < 1):
            raise DeclarationError(f"regions(recompile_limit={limit!r}): give a positive integer, or None")
        if self.on_event is not None and not callable(self.on_event):
            raise DeclarationError(f"regions(on_event={self.on_event!r}): give a function of one event")
        if self.cuda_graphs and self.scope == "block" and whole_block_cuda_graphs_fail():
            raise DeclarationError(
                f"regions: on torch {torch.__version__}, recording a whole checkpointed block as a CUDA graph fails, "
                "as its inputs are freed meanwhile; use scope='feed_forward', or cuda_graphs=False"
            )
        if self.backend != "inductor" and (self.cuda_graphs or self.eager_division or self.options):
            raise DeclarationError("regions: cuda_graphs, eager_division and options need backend='inductor'")
        for name in self.options.keys() & _OWN_OPTIONS.keys():
            raise DeclarationError(f"regions: options may not set {name!r}; {_OWN_OPTIONS[name]}")
        for path in self.bookkeeping:
            if any(other.startswith(f"{path}.") for other in self.bookkeeping):
                raise DeclarationError(f"regions: bookkeeping names both {path!r} and a part of it; keep one")

    @property
    def compile_kwargs(self) -> dict[str, Any]:
        kwargs: dict[str, Any] = {"backend": self.backend, "fullgraph": True, "dynamic": True}
        if self.backend == "inductor":
            kwargs["options"] = {
                # On a GPU this fusion needs one graph for short sequences and one for long ones.
                "triton.mix_order_reduction": False,
                **self.options,
                "emulate_precision_casts": True,
                "triton.cudagraphs": self.cuda_graphs,
                "eager_numerics.division_rounding": self.eager_division,
            }
        return kwargs


def dotted_names(argument: str, given: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    for name in names:
        if not isinstance(name, str) or not all(part.isidentifier() or part.isdigit() for part in name.split(".")):
            shown = repr(name) if isinstance(name, str) else f"a {type(name).__name__}"
            raise DeclarationError(f"regions({argument}=...): give dotted names as strings, not {shown}")
    return tuple(dict.fromkeys(map(str, names)))
