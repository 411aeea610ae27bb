"""Installs regions in a model, and takes them out again."""

from typing import Any

from torchqual._util.errors import DeclarationError
from torchqual.recipes.regions.diagnostics import Diagnostics
from torchqual.recipes.regions.graphs import Graphs
from torchqual.recipes.regions.patches import Patches
from torchqual.recipes.regions.plan import Plan
from torchqual.recipes.regions.region import Region
from torchqual.recipes.regions.selection import installed, select
from torchqual.recipes.tuning.autotune import reuse_autotuning


class RegionHandle(Patches):
    """The regions of one install: their `names`, their `diagnostics`, and `close()`. Also a context manager."""

    def __init__(self, model: Any, plan: Plan) -> None:
        modules = select(model, plan)
        self.names = tuple(modules)
        self.diagnostics = Diagnostics(self.names, plan.on_event)
        self._graphs = {type(module): Graphs(plan) for module in modules.values()}
        self._regions = [
            Region(name, module, plan, self._graphs[type(module)], self.diagnostics, self)
            for name, module in modules.items()
        ]
        if plan.backend == "inductor":
            reuse_autotuning()
        super().__init__(
            (module, "forward", region) for module, region in zip(modules.values(), self._regions, strict=True)
        )

    @staticmethod
    def of(model: Any) -> "RegionHandle":
        """The handle of a model that a `regions(...)` variant built."""
        handles: set[RegionHandle] = {region.handle for _, region in installed(model)}
        if len(handles) != 1:
            raise DeclarationError(f"the model has {len(handles)} open installs of regions, not one")
        return handles.pop()

    @property
    def graphs(self) -> int:
        """How many graphs are held, over all classes of region."""
        return sum(map(len, self._graphs.values()))

    def close(self) -> None:
        # First, so that a forward which cannot be restored is eager all the same.
        for region in self._regions:
            region.close()
        for graphs in self._graphs.values():
            graphs.clear()
        super().close()
