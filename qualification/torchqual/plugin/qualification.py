"""The class that users subclass. It has a test for each check of the checklist."""

from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from torchqual._util.processes import HOST
from torchqual.declare.declaration import Declaration
from torchqual.findings import Check
from torchqual.findings.ids import TIMING_CHECKS
from torchqual.plugin.checklist import CHECKLIST, TIMES
from torchqual.plugin.collect import BUILT_IN
from torchqual.plugin.run import Run
from torchqual.plugin.verdicts import Verdicts


class Qualification(Declaration):
    """Subclass this with `variants`, `model` and `inputs`, and pytest qualifies each variant."""

    @pytest.fixture(autouse=True)
    def _torchqual_request(self, request: pytest.FixtureRequest) -> pytest.FixtureRequest:
        host: Any = request.config.pluginmanager.get_plugin(HOST)
        self.options = host.options if host else Run.of(request.config).options
        return request

    @pytest.fixture
    def _torchqual_verdicts(self, request: pytest.FixtureRequest, variant: str) -> Verdicts | None:
        return None if request.config.pluginmanager.has_plugin(HOST) else Verdicts.of(request.node)

    @pytest.fixture
    def eager(self, request: pytest.FixtureRequest) -> Iterator[Any]:
        """The eager model, after `reset`. Gradients are off unless the class sets `gradients`."""
        with torch.set_grad_enabled(self.gradients):
            yield Run.of(request.config).eager(request)

    @pytest.fixture
    def compiled(self, request: pytest.FixtureRequest, variant: str) -> Iterator[Any]:
        """Each variant's stand-in, loaded from what its build left, after `reset`."""
        Verdicts.of(request.node).require_build()  # one that crashed its child must not be tried in this process
        with torch.set_grad_enabled(self.gradients), Run.of(request.config).compiled(request) as model:
            yield model


def _test_of(check: Check[Any]) -> Callable[..., None]:
    def plain(self: Qualification, _torchqual_verdicts: Verdicts) -> None:
        _torchqual_verdicts.require(check)

    def publishing(self: Qualification, _torchqual_verdicts: Verdicts, benchmark: Any) -> None:
        _torchqual_verdicts.require(check, benchmark)

    test: Any = publishing if check.id in TIMES else plain
    test.__name__, test.__qualname__, test.__doc__ = check.test_name, check.test_name, check.description
    setattr(test, BUILT_IN, check)
    return pytest.mark.benchmark(test) if check.id in TIMING_CHECKS else test


for _check in CHECKLIST:
    setattr(Qualification, _check.test_name, _test_of(_check))
