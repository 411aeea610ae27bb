"""The checklist. Each test's docstring is its description in the report."""

from collections.abc import Iterator
from typing import Any

import pytest
import torch

from torchqual.declare.declaration import Declaration
from torchqual.plugin.run import Run
from torchqual.plugin.verdicts import Verdicts


class Qualification(Declaration):
    """Subclass this with `variants`, `model` and `inputs`, and pytest qualifies each variant."""

    @pytest.fixture(autouse=True)
    def _torchqual_options(self, request: pytest.FixtureRequest) -> None:
        self.options = Run.of(request.config).options

    @pytest.fixture
    def eager(self, request: pytest.FixtureRequest) -> Iterator[Any]:
        """The eager model, after `reset`. Gradients are off unless the class sets `gradients`."""
        with torch.set_grad_enabled(self.gradients):
            yield Run.of(request.config).eager(request.node)

    @pytest.fixture
    def compiled(self, request: pytest.FixtureRequest, variant: str) -> Iterator[Any]:
        """Each variant's stand-in, loaded from what its build left, after `reset`."""
        with torch.set_grad_enabled(self.gradients), Run.of(request.config).compiled(request.node) as model:
            yield model

    @pytest.fixture
    def verdicts(self, request: pytest.FixtureRequest, variant: str) -> Verdicts:
        return Run.of(request.config).verdicts(request.node)

    def test_compiled_code_ran(self, verdicts: Verdicts) -> None:
        """Compiled code ran on every input, and the reference stayed eager."""
        verdicts.require("build", "outputs")

    def test_structure(self, verdicts: Verdicts) -> None:
        """The outputs have eager's tree, shapes, dtypes and devices."""
        verdicts.require("build", "outputs")

    def test_finite(self, verdicts: Verdicts) -> None:
        """Neither side gives NaN or infinity."""
        verdicts.require("build", "outputs")

    def test_error(self, verdicts: Verdicts) -> None:
        """Each output is within a small multiple of eager's own rounding noise, and within the declared bounds."""
        verdicts.require("build", "outputs")

    def test_side_effects(self, verdicts: Verdicts) -> None:
        """Arguments and buffers end as eager leaves them, nothing new is aliased, and earlier outputs survive."""
        verdicts.require("build", "outputs")

    def test_gradients(self, verdicts: Verdicts) -> None:
        """The gradients of inputs and parameters are within a small multiple of eager's rounding noise."""
        verdicts.require("build", "outputs")

    def test_lossy_budget(self, verdicts: Verdicts) -> None:
        """The lossy step alone, in eager, stays within its budget."""
        verdicts.require("build", "lossy")

    def test_sweep(self, verdicts: Verdicts) -> None:
        """The checks above also hold across the declared inputs and a package's dynamic ranges."""
        verdicts.require("build", "sweep")

    @pytest.mark.benchmark
    def test_cold_start(self, verdicts: Verdicts, benchmark: Any) -> None:
        """Time to the first result, in a fresh process with empty caches."""
        verdicts.publish(benchmark, [verdicts.measured("build", "build")["seconds"]])

    @pytest.mark.benchmark
    def test_restart(self, verdicts: Verdicts, benchmark: Any) -> None:
        """A second process hits the caches, times no kernel and gives the first one's outputs."""
        verdicts.publish(benchmark, [verdicts.measured("warm", "startup")["warm_s"]])
        verdicts.require("warm", "startup")

    @pytest.mark.benchmark
    def test_carried_cache(self, verdicts: Verdicts) -> None:
        """So does a process whose cache was carried to another folder, or through cache artifacts."""
        verdicts.measured("build", "outputs")
        for carrier in self.carried_caches:
            verdicts.require(carrier, f"carried_{carrier}")

    @pytest.mark.benchmark
    def test_warm_start_budget(self, verdicts: Verdicts) -> None:
        """The warm start takes no longer than `max_warm_start_s`."""
        verdicts.need_quiet_machine()
        seconds = verdicts.measured("warm", "startup")["warm_s"]
        if seconds > self.max_warm_start_s:
            verdicts.fail(f"budget: the warm start took {seconds:.3g} s, allowed {self.max_warm_start_s:g} s")

    @pytest.mark.benchmark
    def test_eager_latency(self, verdicts: Verdicts, benchmark: Any) -> None:
        """Time a call of the eager model: warmed, synchronised, in turns with the compiled one."""
        verdicts.need_quiet_machine()
        verdicts.publish(benchmark, verdicts.measured("warm", "latency")["eager"]["samples_s"])

    @pytest.mark.benchmark
    def test_compiled_latency(self, verdicts: Verdicts, benchmark: Any) -> None:
        """Time a call of the compiled model: warmed, synchronised, in turns with the eager one."""
        verdicts.need_quiet_machine()
        verdicts.publish(benchmark, verdicts.measured("warm", "latency")["compiled"]["samples_s"])

    @pytest.mark.benchmark
    def test_speedup_budget(self, verdicts: Verdicts) -> None:
        """The speed-up is at least `min_speedup`."""
        verdicts.need_quiet_machine()
        speedup = verdicts.measured("warm", "latency")["speedup"]
        if speedup < self.min_speedup:
            verdicts.fail(f"budget: the speed-up is {speedup:.3g}×, and must be at least {self.min_speedup:g}×")

    def test_known_failure(self, verdicts: Verdicts) -> None:
        """The declared known failure still fails."""
        verdicts.require_failure()

    def test_baseline(self, verdicts: Verdicts) -> None:
        """Nothing has vanished, loosened, crept up or slowed down since the baseline."""
        verdicts.require_no_regression()
