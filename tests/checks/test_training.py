"""Gradients that are missing or say nothing, and the parameters that a call updates."""

import pytest
import torch
from torch import nn
from trials import caveats, declare, first, judged, kinds, planted, traced

from torchqual import inductor

QUICK = inductor(backend="aot_eager")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(16, 8, bias=False) for _ in range(2))

    def forward(self, x):
        return [head(x) for head in self.heads]


def test_zeros_where_eager_gives_a_parameter_no_gradient_fail():
    declared = declare(TwoHeads, run=lambda self, model, x: model(x)[0], gradients=True)
    assert not judged(declared, traced).findings
    found = judged(declared, QUICK)
    assert first(found, "check", "kind", "path") == ("gradients", "structure", "gradient of parameter heads.1.weight")


def test_so_does_none_where_eager_gives_zeros():
    declared = declare(TwoHeads, run=lambda self, model, x: model(x)[0] + 0 * model(x)[1], gradients=True)
    assert kinds(judged(declared, planted(lambda f, x: [f(x)[0], f(x)[1].detach()]))) == {("gradients", "structure")}


class Adapter(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.randn(16, 4)), nn.Parameter(torch.full((4, 16), start))

    def forward(self, x):
        return x + x @ self.down @ self.up


@pytest.mark.parametrize(("start", "expected"), [(0.0, {"zero_gradient"}), (0.1, set())])
def test_a_gradient_that_is_always_zero_gets_a_caveat(start, expected):
    found = judged(declare(lambda: Adapter(start), gradients=True), QUICK)
    assert (kinds(found), caveats(found)) == (set(), expected)


class MostlyIdle(nn.Linear):
    def __init__(self, residue=0.0):
        super().__init__(16, 8, bias=False)
        self.idle, self.residue = nn.ParameterList(torch.ones(8) for _ in range(3)), residue

    def forward(self, x):
        return super().forward(x) + self.residue * sum(self.idle)


@pytest.mark.parametrize(("residue", "expected"), [(1e-9, set()), (1e-2, {("gradients", "gradient")})])
def test_gradients_that_are_zero_do_not_set_the_scale_of_rounding(residue, expected):
    def build(model, example):
        model.residue = residue
        return traced(model)

    found = kinds(judged(declare(MostlyIdle, gradients=True), build))
    assert {each for each in found if each[0] == "gradients"} == expected


class Learner(nn.Linear):
    rate = 0.1

    def forward(self, x):
        output = super().forward(x)
        self.weight.data -= self.rate * output.T @ x
        return output


def with_rate(rate):
    def build(model, example):
        model.rate = rate
        return traced(model)

    return build


def test_a_parameter_that_inference_updates_is_compared():
    declared = declare(lambda: Learner(16, 8), lambda: [torch.rand(4, 16)])
    assert not judged(declared, with_rate(0.1)).findings
    found = judged(declared, with_rate(0.101))
    assert ("state", 1, 0, "parameter weight") in {(f.kind, f.call, f.repeat, f.path) for f in found.failures}


def stepping(optimiser, dtype):
    """One step, so that no later output can give a wrong update away."""

    def model():  # the first bias has no effect, so Adam steps on rounding alone
        layers = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32, track_running_stats=False), nn.Linear(32, 4))
        layers.rate = 0.01
        return layers.to(dtype)

    def run(self, model, x):
        self.optimiser = getattr(self, "optimiser", None) or optimiser(model.parameters(), lr=model.rate)
        loss = model(x).float().square().mean()
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss

    return declare(model, lambda: [torch.randn(64, 16).to(dtype)], run=run, gradients=True)


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize(("dtype", "wrong_rates"), [(torch.float32, (1.0, 0.011, 0.0)), (torch.bfloat16, (1.0,))])
def test_the_last_optimiser_step_is_judged(optimiser, dtype, wrong_rates):
    declared = stepping(optimiser, dtype)
    assert not judged(declared, inductor(backend="aot_eager_decomp_partition")).findings
    for rate in wrong_rates:
        assert kinds(judged(declared, with_rate(rate))) == {("side_effects", "update")}


@pytest.mark.parametrize("factor", [1, 0, -1, 2], ids=["right", "no step", "ascent", "doubled"])
def test_so_is_a_step_that_bfloat16_mostly_rounds_away(factor):
    def model():
        layers = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).bfloat16()
        layers.rate = 2e-5
        return layers

    def run(self, model, x):
        self.optimiser = getattr(self, "optimiser", None) or torch.optim.AdamW(model.parameters())
        self.optimiser.param_groups[0]["lr"] = model.rate
        model(x).float().square().mean().backward()
        self.optimiser.step()
        self.optimiser.zero_grad()

    declared = declare(model, lambda: [torch.randn(32, 64).bfloat16() for _ in range(3)], run=run, gradients=True)
    otherwise_rounded = inductor(backend="aot_eager_decomp_partition")
    found = judged(declared, otherwise_rounded if factor == 1 else with_rate(factor * 2e-5))
    assert kinds(found) == (set() if factor == 1 else {("side_effects", "update")})
    if factor == 1:
        assert "barely_compiled" not in caveats(found)


def test_a_step_whose_ups_and_downs_cancel_is_still_seen():
    """The candidate moves 50 weights up by a last place and 50 down. Eager's gradient moves one more."""

    class Weights(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((101,), 1.5, dtype=torch.bfloat16))
            self.last = 0.51

        def forward(self, x):
            return self.weight * x

    def run(self, model, x):
        model.weight.grad = None
        model(x).sum().backward()
        with torch.no_grad():
            rates = torch.tensor([1.0] * 100 + [model.last]) * 2**-7
            model.weight.copy_(model.weight.double() - rates * model.weight.grad)

    def rounds_the_last_the_other_way(model, example):
        model.last = 0.49
        return inductor(backend="aot_eager")(model, example)

    signs = torch.tensor([1.0, -1.0] * 50 + [1.0]).bfloat16()
    declared = declare(Weights, lambda: [signs.clone()], run=run, gradients=True)
    assert kinds(judged(declared, rounds_the_last_the_other_way)) == set()


@pytest.mark.parametrize("size", [2, 10_000])
@pytest.mark.parametrize("swaps", [False, True])
def test_a_call_that_only_swaps_two_weights_has_changed_them(size, swaps):
    def run(self, model, x):
        result = model(x)
        if getattr(model, "swaps", False):
            model.bias.data[[0, -1]] = model.bias.data[[-1, 0]]
        return result

    def build(model, example):
        model.swaps = swaps
        return inductor(backend="aot_eager")(model, example)

    found = judged(declare(lambda: nn.Linear(4, size), lambda: [torch.randn(3, 4)], run=run), build)
    assert (("side_effects", "state") in kinds(found)) == swaps
