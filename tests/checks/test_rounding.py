"""What other rounding does: to long sums, and to ties inside a derivative."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from trials import caveats, declare, judged, kinds, planted, traced, trial

from torchqual import inductor
from torchqual.judge import Judgement
from torchqual.trial.choices.kinks import shows_flips
from torchqual.trial.snapshots.check import Snapshotting, snapshot
from torchqual.trial.snapshots.taking import take_snapshot
from torchqual.trial.summation import RunningSums


def steeper(y, gain):
    return y.detach() + gain * (y - y.detach())


def term_by_term(rows, columns):
    total = torch.zeros(len(rows), columns.shape[1])
    for left, right in zip(rows.T.double(), columns.double(), strict=True):
        total = torch.addr(total.double(), left, right).float()
    return total


def wide_convolutions(width):
    layers = [nn.Conv2d(3, width, 3, stride=4), *(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_wide_convolutions_compiled_to_channels_last_raise_no_alarm(mode):
    declared = declare(
        lambda: wide_convolutions(512), lambda: [torch.rand(1, 3, 48, 48)], run=lambda _, model, x: mode()(model)(x)
    )
    assert not judged(declared, inductor()).findings
    assert judged(declared, planted(lambda f, x: f(x) * 1.00001)).failures


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_a_matmul_may_add_term_by_term(draw):
    weight = draw(8192, 64, generator=torch.Generator().manual_seed(1))
    declared = declare(lambda: lambda x: x @ weight.to(x), lambda: [draw(64, 8192)])
    assert not judged(declared, planted(lambda f, x: (f(x), term_by_term(x, weight))[1])).findings
    assert judged(declared, planted(lambda f, x: f(x) * 1.00001)).failures


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: F.linear(x, w, w[:, 0]),
        lambda x, w: torch.einsum("ik,jk->ij", x, w),
        lambda x, w: (x[None] @ w.T[None])[0],
        lambda x, w: F.conv1d(x[..., None], w[..., None])[..., 0],
        lambda x, w: F.conv_transpose2d(x[..., None, None], w.T[..., None, None])[..., 0, 0],
    ],
)
def test_the_error_that_is_modelled_is_that_of_a_running_sum(product, mode):
    x, w = torch.randn(2, 64, 2048, generator=torch.Generator().manual_seed(0))
    real = term_by_term(x, w.T) - x.double() @ w.T.double()
    with mode(), RunningSums(0):
        rounded = product(x, w)
    assert (rounded - product(x, w)).norm() == pytest.approx(real.norm(), rel=0.25)


def test_equal_terms_may_all_round_one_way():
    """The gradient of a pooled mean is the same at each position, and a batch norm's derivative adds those up."""

    def model():
        def block(inputs):
            return nn.Conv2d(inputs, 64, 3), nn.BatchNorm2d(64), nn.GELU()

        return nn.Sequential(*block(3), *block(64), nn.BatchNorm2d(64), nn.ReLU(), nn.AdaptiveAvgPool2d(1))

    declared = declare(model, lambda: [torch.randn(8, 3, 24, 24)], gradients=True, kernels=True)
    assert not judged(declared, inductor()).findings
    assert judged(declared, planted(lambda f, x: steeper(f(x), 1.001))).failures


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_running_mean_that_is_zero_but_for_rounding_raises_no_alarm(dtype):
    def declared():
        return nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64)).to(dtype)

    def shifted(by):
        def build(model, example):
            compiled = torch.compile(model, backend="eager")
            return lambda x: (compiled(x.flip(0)).flip(0), model[2].running_mean.add_(by))[0]

        return build

    norms = declare(declared, lambda: [torch.randn(512, 64).to(dtype)])
    assert not judged(norms, shifted(0)).findings
    assert kinds(judged(norms, shifted(200 * torch.finfo(dtype).eps))) == {("side_effects", "state")}


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
@pytest.mark.parametrize("axes", [{}, {"dim": 1}, {"dim": (-1, 0), "keepdim": True}], ids=str)
def test_a_running_sum_is_the_same_sum(reduce, axes):
    x = torch.rand(3, 5000, 2).transpose(0, 2)
    x[0, 0, 0] = -torch.inf
    with RunningSums(0):
        total = reduce(x, **axes)
    torch.testing.assert_close(total, reduce(x, **axes), rtol=2e-5, atol=0)


KINKS = {
    "relu": F.relu,
    "leaky": F.leaky_relu,
    "clipped": lambda y: F.hardtanh(y, -6, 0),
    "L1": torch.abs,
    "pooling": lambda y: F.max_pool1d(torch.stack([y, torch.zeros_like(y)], -1), 2)[..., 0],
    "smooth": F.gelu,
}


TIE = 2**-22
"""About the rounding of a running sum of 1,024 such terms."""


class Tied(nn.Module):
    """One score is `gap` below its kink. Its terms have few digits, so that eager is exact there on any machine."""

    def __init__(self, kink, gap):
        super().__init__()
        self.kink, self.first, self.last = KINKS[kink], nn.Linear(1024, 64), nn.Linear(64, 8)
        self.first.weight.data[0].mul_(1024).round_().div_(1024)
        self.first.bias.data[0] = -gap - tied_input()[0].double() @ self.first.weight[0].double()

    def forward(self, x):
        return self.last(self.kink(self.first(x))).square().mean()


def tied_input():
    return torch.randn(64, 1024, generator=torch.Generator().manual_seed(3)).mul(16).round() / 16


def tied(kink, gap=TIE, **members):
    return declare(lambda: Tied(kink, gap), lambda: [tied_input()], gradients=True, **members)


def nudged(by, gain=1.0):
    """Moves that score, and scales the gradients before it."""

    def hook(_, args, y):
        y = y + by * (torch.arange(y.numel(), device=y.device).view_as(y) == 0)
        return steeper(y, gain)

    def build(model, example):
        model.first.register_forward_hook(hook)
        return torch.compile(model, backend="eager")

    return build


@pytest.mark.parametrize("kink", [each for each in KINKS if each != "smooth"])
def test_a_tie_that_only_the_candidate_flips_raises_no_alarm(kink):
    found = judged(tied(kink), nudged(2 * TIE))
    assert not found.findings
    assert "gradient_ties" in caveats(found)


def test_nor_does_what_it_leads_to_in_later_steps():
    def run(self, model, x):
        optimiser = torch.optim.SGD(model.parameters(), lr=1.0)
        optimiser.zero_grad()
        (loss := model(x)).backward()
        optimiser.step()
        return loss

    declared = declare(lambda: Tied("relu", TIE), lambda: [tied_input()] * 3, gradients=True, run=run)
    found = judged(declared, nudged(2 * TIE))
    assert not found.findings
    assert "gradient_ties" in caveats(found)


@pytest.mark.parametrize(
    ("kink", "gap", "variant"),
    [
        ("relu", TIE, nudged(2 * TIE, gain=1.05)),
        ("relu", 1e-3, nudged(2e-3)),
        ("relu", 1e-3, nudged(0, gain=1.0001)),
        ("smooth", TIE, nudged(0, gain=1.0001)),
    ],
    ids=["a fault beside the flip", "a flip that was no tie", "no tie", "no kink"],
)
def test_ties_excuse_no_other_wrong_gradient(kink, gap, variant):
    assert ("gradients", "gradient") in kinds(judged(tied(kink, gap), variant))


@pytest.mark.parametrize(("kink", "flips"), [("relu", True), ("smooth", False)])
def test_opposite_samples_cancel_unless_a_tie_flips(kink, flips):
    found, paths = trial(tied(kink), traced), frozenset({"gradient of parameter first.weight"})
    samples = found.setup.eager.noise(found.started.calls, found.setup.subject.route, [], paths, ties=True)
    assert (len(samples), shows_flips(samples, paths)) == (6, flips)


def test_a_smooth_models_wrong_gradient_is_not_put_down_to_ties():
    found = judged(tied("smooth"), nudged(0, gain=1.0001))
    assert found.failures
    assert "gradient_ties" not in caveats(found)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_pass_that_rests_on_flips_has_its_kernels_judged(dropout):
    def model():
        (net := Tied("relu", TIE)).last.register_forward_hook(lambda _, args, y: F.dropout(y, dropout))
        return net

    def build(model, example):
        nudged(2 * TIE)(model, example)
        return inductor()(model, example)

    found = trial(declare(model, lambda: [tied_input()], gradients=True), build)
    figures = found.inspector.evidence().figures
    assert not found.judgement.findings
    assert "gradient_ties" in caveats(found.judgement)
    assert figures.judged >= figures.total - bool(dropout) > 0  # the draw itself cannot be run again


@pytest.mark.parametrize(("gain", "found"), [(1.0, set()), (1.05, {("snapshot", "values")})])
def test_a_tie_that_flips_after_an_upgrade_fails_no_snapshot(gain, found, tmp_path):
    def upgraded():
        nudged(2 * TIE, gain)(model := Tied("relu", TIE), None)
        return model

    take_snapshot(trial(tied("relu"), traced), path := tmp_path / "snapshot.npz")
    today, judgement = trial(declare(upgraded, lambda: [tied_input()], gradients=True), traced), Judgement()
    judgement.run(snapshot, Snapshotting(today, path, update=False))
    assert (kinds(judgement), caveats(judgement)) == (found, set() if found else {"gradient_ties"})


def deep(layer, norm, width):
    """A kernel does not round between the norm and the tanh, and eager does."""
    return nn.Sequential(*(each for _ in range(10) for each in (layer(width), norm(width), nn.Tanh(), nn.ReLU())))


def with_gradient(fault):
    def build(model, example):
        model[4].weight.register_hook(fault)
        return inductor()(model, example)

    return build


@pytest.mark.parametrize(
    "fault",
    [None, lambda grad: 1.5 * grad, lambda grad: grad * (torch.arange(128) != 5)[:, None], lambda grad: grad.T.clone()],
    ids=["right", "stretched", "a row lost", "transposed"],
)
def test_in_16_bits_flips_may_take_the_noise_far_over_the_ceiling(fault):
    def model():
        return deep(lambda width: nn.Linear(width, width, bias=False), nn.BatchNorm1d, 128)

    def run(self, model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    declared = declare(model, lambda: [torch.randn(256, 128)], gradients=True, run=run)
    found = judged(declared, with_gradient(fault) if fault else inductor())
    assert caveats(found) == {"gradient_ties"}
    assert {each.path for each in found.findings} == ({"gradient of parameter 4.weight"} if fault else set())


def test_noise_that_other_rounding_does_not_make_excuses_no_gradient():
    def model():
        layer = nn.Linear(16, 16).bfloat16()
        return nn.Sequential(layer, Steeper())

    class Steeper(nn.Module):
        def forward(self, y):
            return steeper(y, 1 if y.dtype is torch.bfloat16 else 1.5)

    declared = declare(model, lambda: [torch.randn(64, 16).bfloat16()], gradients=True)
    assert not judged(declared, traced).findings
    assert kinds(judged(declared, planted(lambda f, x: steeper(f(x), 0.8)))) == {("gradients", "gradient")}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
class TestOnAGpu:
    def test_a_triton_matmul_may_add_term_by_term(self):
        declared = declare(lambda: nn.Linear(8192, 64).cuda(), lambda: [torch.randn(64, 8192).cuda()])
        templates = inductor(options={"max_autotune": True, "max_autotune_gemm_backends": "TRITON"})
        assert not trial(declared, templates, torch.device("cuda")).judgement.findings
        assert trial(declared, planted(lambda f, x: f(x) * 1.00001), torch.device("cuda")).judgement.failures

    @pytest.mark.parametrize(("gain", "is_right"), [(1.0, True), (1.05, False)])
    def test_a_tie_may_flip(self, gain, is_right):
        declared = declare(lambda: Tied("relu", TIE).cuda(), lambda: [tied_input().cuda()], gradients=True)
        found = trial(declared, nudged(2 * TIE, gain), torch.device("cuda")).judgement
        assert (not found.findings, "gradient_ties" in caveats(found)) == (is_right, True)

    def test_a_deep_convolutional_network_trains_in_tf32(self):
        def model():
            return deep(lambda width: nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d, 64).cuda()

        declared = declare(model, lambda: [torch.randn(4, 64, 24, 24).cuda()], gradients=True)
        assert not trial(declared, inductor(), torch.device("cuda")).judgement.findings
        assert trial(declared, planted(lambda f, x: f(steeper(x, 1.5))), torch.device("cuda")).judgement.failures
