import logging
import os
import weakref

import pytest
import torch
from torch import nn

from torchqual import GateError, Package, startup_gate
from torchqual._util.errors import DeclarationError

pytestmark = pytest.mark.xdist_group("gate")


def service_model(fault=None):
    class Tied(nn.Module):  # local, as in a service's main script: the worker cannot import it
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
            self.second.weight = self.first.weight
            self.register_buffer("order", torch.arange(8).flip(0))
            self.calls = 0

        def forward(self, x):
            if fault == "abort":
                os.abort()
            self.calls += 1
            return self.second(self.first(x))[:, self.order] + (self.calls if fault == "frozen" else 0)

    torch.manual_seed(0)
    return Tied().eval()


INPUTS = [torch.full((2, 8), 0.5), torch.linspace(-1, 1, 16).view(2, 8)]


def assert_untouched(model):
    assert "forward" not in vars(model)
    assert model.calls == 0
    torch.testing.assert_close(model.state_dict(), service_model().state_dict(), rtol=0, atol=0)


def test_swaps_frees_the_weights_and_reuses_the_package_under_a_lease(tmp_path, caplog):
    caplog.set_level(logging.INFO, "torchqual.gate")
    model = service_model()
    weights = [weakref.ref(tensor) for tensor in (model.first.weight, model.order)]
    first = startup_gate(model, INPUTS, cache=tmp_path, strict=True)
    assert (first.backend, first.reused, first.released_bytes) == ("aoti", False, (64 + 8 + 8) * 4 + 8 * 8)
    assert isinstance(model.forward, Package)
    assert [ref() for ref in weights] == [None, None]
    assert next(model.parameters()).dtype == torch.float32
    torch.testing.assert_close(model(INPUTS[1]), service_model()(INPUTS[1]))
    assert "back end: aoti, compiled in" in caplog.text
    assert startup_gate(model, INPUTS).package == first.package

    leased = []
    restarted = service_model()
    second = startup_gate(
        restarted, INPUTS, cache=tmp_path, strict=True, keep=["first"], lease=lambda step: leased.append(step) or step
    )
    assert (second.reused, second.package, len(leased)) == (True, first.package, 1)
    assert not restarted.forward.loaded
    assert restarted.second.weight.numel() == 64  # tied to one that is kept
    assert restarted.second.bias.numel() == 0


def test_a_package_that_is_wrong_on_a_later_call_is_not_swapped_in(caplog):
    model = service_model("frozen")
    result = startup_gate(model, INPUTS)
    assert result.backend == "eager"
    assert "does not match eager on call" in caplog.text
    assert_untouched(model)


def test_a_crashed_worker_leaves_the_model_alone_and_strict_raises():
    model = service_model("abort")
    with pytest.raises(GateError, match="killed by SIGABRT"):
        startup_gate(model, INPUTS, strict=True)
    assert_untouched(model)


def test_a_refused_lease_and_a_timeout_stay_eager():
    def no_quota(step):
        raise RuntimeError("no quota")

    model = service_model()
    assert "no quota" in startup_gate(model, INPUTS, lease=no_quota).reason
    assert "timed out" in startup_gate(model, INPUTS, timeout=0.1).reason
    assert_untouched(model)


def test_a_failure_during_the_swap_is_raised_even_without_strict():
    class Sealed(nn.ReLU):
        def __setattr__(self, name, value):
            if name == "forward":
                raise AttributeError("sealed")
            super().__setattr__(name, value)

    with pytest.raises(GateError, match=r"swap failed part-way.*sealed"):
        startup_gate(Sealed(), INPUTS)


def test_the_environment_turns_it_off(monkeypatch):
    monkeypatch.setenv("TORCHQUAL_GATE", "0")
    model = service_model()
    assert startup_gate(model, INPUTS, strict=True).backend == "eager"
    assert_untouched(model)


def test_wrong_arguments_are_named():
    with pytest.raises(DeclarationError, match="no inputs"):
        startup_gate(service_model(), [])
    with pytest.raises(DeclarationError, match="no such weight"):
        startup_gate(service_model(), INPUTS, keep=["third"])
