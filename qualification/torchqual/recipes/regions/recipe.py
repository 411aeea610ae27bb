"""The `regions` recipe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torchqual._util.errors import DeclarationError
from torchqual.declare.variant import Example, Hardware, Variant
from torchqual.recipes.regions.diagnostics import Event
from torchqual.recipes.regions.handle import RegionHandle
from torchqual.recipes.regions.plan import Plan, dotted_names


@dataclass(frozen=True)
class RegionVariant(Variant):
    """A variant that training code installs directly: it needs no example call."""

    plan: Plan = field(kw_only=True)

    def install(self, model: Any) -> RegionHandle:
        """Change `model` in place, until the handle is closed."""
        return RegionHandle(model, self.plan)


def regions(
    blocks: str | Sequence[str],
    *,
    scope: Literal["block", "feed_forward"] = "block",
    feed_forward: str = "ffn",
    cuda_graphs: bool = False,
    eager_division: bool = False,
    dynamic: str | Sequence[str] = (),
    bookkeeping: str | Sequence[str] = (),
    recompile_limit: int | None = None,
    on_limit: Literal["raise", "eager"] = "raise",
    on_event: Callable[[Event], None] | None = None,
    backend: str | Callable[..., Any] = "inductor",
    options: Mapping[str, Any] | None = None,
) -> RegionVariant:
    """Compile each checkpoint-wrapped block, or each block's feed-forward, for calls with gradients.

    `blocks` are dotted paths to wrapped blocks or to containers of them. docs/regions.md describes the rest.
    """
    if not isinstance(feed_forward, str):
        raise DeclarationError("regions(feed_forward=...): give one dotted name, such as 'ffn' or 'mlp'")
    plan = Plan(
        blocks=dotted_names("blocks", blocks),
        scope=scope,
        feed_forward=dotted_names("feed_forward", feed_forward)[0],
        cuda_graphs=cuda_graphs,
        eager_division=eager_division,
        dynamic=dotted_names("dynamic", dynamic),
        bookkeeping=dotted_names("bookkeeping", bookkeeping),
        recompile_limit=recompile_limit,
        on_limit=on_limit,
        on_event=on_event,
        backend=backend,
        options=dict(options or {}),
    )

    def build(model: Any, example: Example) -> Any:
        RegionHandle(model, plan)
        return model

    settings = {"recipe": "regions", "scope": scope, **plan.compile_kwargs}
    settings["backend"] = getattr(backend, "__name__", str(backend))
    if recompile_limit:
        settings |= {"recompile_limit": recompile_limit, "on_limit": on_limit}
    return RegionVariant(build, needs=Hardware("cuda") if cuda_graphs else None, settings=settings, plan=plan)
