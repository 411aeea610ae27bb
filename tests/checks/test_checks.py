"""The checks of a build: each kind of fault is planted, and must be named."""

import itertools
import os

import pytest
import torch
from torch import nn
from trials import Net, declare, first, judged, kinds, planted, traced, trial

from torchqual import Bounds, Variant, aoti, inductor


def untouched(model, example):
    return model


def compiled_but_unused(model, example):
    traced(model)(*example.args)
    return model


def compiled_decoy(model, example):
    decoy = traced(torch.sin)
    return lambda x: (decoy(x), model(x))[1]


def compiled_once(model, example):
    sides = itertools.chain([traced(model)], itertools.repeat(model))
    return lambda x: next(sides)(x)


def reusing(model, example):
    compiled, out = traced(model), torch.empty(8, 16)
    return lambda x: out.copy_(compiled(x))


def stale(model, example):
    compiled = traced(model)
    return lambda x: compiled(*example.args)


def drifting_weights(model, example):
    compiled = traced(model)
    return lambda x: (compiled(x), model[0].bias.data.add_(1e-3))[0]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (untouched, ("compiled_code_ran", "not compiled", 1, None)),
        (compiled_but_unused, ("compiled_code_ran", "not compiled", 1, None)),
        (compiled_decoy, ("compiled_code_ran", "not compiled", None, None)),
        (compiled_once, ("compiled_code_ran", "not compiled", 2, None)),
        (planted(lambda f, x: f(x) + 1e-3), ("error", "values", 1, "output")),
        (planted(lambda f, x: f(x)[None]), ("structure", "shape", 1, "output")),
        (planted(lambda f, x: f(x).double()), ("structure", "dtype", 1, "output")),
        (planted(lambda f, x: (f(x),)), ("structure", "structure", 1, "output")),
        (planted(lambda f, x: f(x).log()), ("finite", "non-finite", 1, "output")),
        (planted(lambda f, x: (f(x), x.mul_(2))[0]), ("side_effects", "mutation", 1, "argument 0")),
        (planted(lambda f, x: x.copy_(f(x))), ("side_effects", "aliasing", 1, "output")),
        (reusing, ("side_effects", "aliasing", 1, "output")),
        (stale, ("error", "values", 2, "output")),
        (drifting_weights, ("side_effects", "state", 1, "parameter 0.bias")),
        (planted(lambda f, x: 1 / 0), ("compiled_code_ran", "error", 1, None)),
    ],
)
def test_planted_fault_is_named(build, expected):
    assert expected in [(each.check, each.kind, each.call, each.path) for each in judged(Net, build).failures]


@pytest.mark.parametrize(
    ("build", "completed"),
    [
        (traced, {"compiled_code_ran", "structure", "finite", "error", "side_effects", "kernels"}),
        (planted(lambda f, x: f(x)[None]), {"compiled_code_ran", "structure", "side_effects", "kernels"}),
        (planted(lambda f, x: 1 / 0), {"compiled_code_ran"}),
    ],
)
def test_only_a_check_that_saw_everything_is_completed(build, completed):
    assert judged(Net, build).completed == completed


@pytest.mark.parametrize("build", [traced, planted(lambda f, x: f(x).clone()), Variant(reusing, reuses_outputs=True)])
def test_correct_variant_has_no_finding(build):
    assert not judged(Net, build).findings


@pytest.mark.parametrize(
    "build",
    [lambda model, example: torch.compile(model), inductor(), aoti()],
    ids=["raw", "inductor", "aoti"],
)
def test_real_compile_has_no_finding(build):
    found = judged(declare(lambda: Net().model("cpu").bfloat16(), lambda: [torch.randn(8, 16).bfloat16()]), build)
    assert not found.findings
    assert found.measured[0].output.noise > 0


def test_falling_back_past_the_recompile_limit_is_no_pass():
    declared = declare(inputs=lambda: [torch.randn(rows, 16) for rows in range(2, 13)])
    found = judged(declared, inductor(backend="eager", dynamic=False))
    assert first(found, "kind", "call") == ("not compiled", 9)


def test_operators_that_are_only_traced_do_not_count_as_eager():
    def recompiling(model, example):
        calls, compiled = itertools.count(), torch.compile(lambda x, _: model(x) * len(_) ** 0, backend="eager")
        return lambda x: compiled(x, "x" * min(next(calls), 3))

    assert not judged(Net, recompiling).findings


def test_a_compiled_reference_is_no_pass():
    assert ("compiled_code_ran", "reference") in kinds(judged(declare(lambda: traced(nn.Linear(16, 2))), untouched))


def test_a_layout_that_is_misread_is_named():
    declared = declare(inputs=lambda: [torch.randn(16, 16), torch.randn(16, 16).T])
    found = judged(declared, planted(lambda f, x: f(x.as_strided((16, 16), (16, 1)))))
    assert first(found, "call", "cause") == (2, "layout")


def test_a_baked_in_scalar_is_named():
    declared = declare(
        lambda: lambda x, most: x.clamp_max(most), lambda: [(torch.randn(50), 0.5), (torch.randn(50), 0.1)]
    )
    assert first(judged(declared, planted(lambda f, x, _: f(x, 0.5))), "call", "cause") == (2, "scalar")


def test_a_fault_at_one_shape_is_named():
    declared = declare(inputs=lambda: [torch.randn(32, 16), torch.randn(21, 16)])
    found = judged(declared, planted(lambda f, x: f(x) + len(x) % 2))
    assert first(found, "call", "cause") == (2, "shape")


def test_a_lost_write_to_an_argument_fails():
    declared = declare(lambda: lambda x: x.mul_(2).sum())
    assert not judged(declared, traced).findings
    assert first(judged(declared, planted(lambda f, x: f(x.clone()))), "kind", "path") == ("mutation", "argument 0")


def test_a_wrong_write_to_an_argument_fails():
    declared = declare(lambda: lambda x: x.mul_(2).sum())
    found = judged(declared, planted(lambda f, x: (f(x), x.add_(1))[0]))
    assert first(found, "kind", "call", "path", "numeric") == ("mutation", 1, "argument 0", True)


def test_overlapping_arguments_stay_overlapping():
    def inputs():
        base = torch.randn(9)
        return [(torch.randn(8), torch.randn(8)), (base[1:], base[:-1])]

    declared = declare(lambda: lambda a, b: a.mul_(2) + b, inputs)
    assert not judged(declared, traced).findings
    assert first(judged(declared, planted(lambda f, a, b: f(a, b.clone()))), "call", "cause") == (2, "overlap")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        return x.sin()


def test_a_frozen_buffer_fails():
    assert not judged(declare(Counting), traced).findings
    found = judged(declare(Counting), lambda model, example: traced(lambda x: x.sin()))
    assert first(found, "check", "kind", "call", "path") == ("side_effects", "state", 1, "buffer steps")


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient * 0.99)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda f, x: Halved.apply(f(x)), "gradient of parameter 0.weight"),
        (lambda f, x: f(Halved.apply(x)), "gradient of argument 0"),
        (lambda f, x: f(x.detach()), "gradient of argument 0"),
    ],
)
def test_a_wrong_gradient_fails_though_the_outputs_match(fault, expected):
    declared = declare(inputs=lambda: [torch.randn(8, 16, requires_grad=True)], gradients=True)
    assert not judged(declared, inductor(backend="aot_eager")).findings
    found = judged(declared, planted(fault))
    assert {each.check for each in found.failures} == {"gradients"}
    assert expected in {each.path for each in found.failures}


class Unseeded(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x.sin() + self.size * self.noise(x)

    @torch.compiler.disable
    def noise(self, x):
        return torch.randn(x.shape, generator=torch.Generator().manual_seed(int.from_bytes(os.urandom(4))))


def test_an_unrepeatable_eager_is_incomplete_but_its_structure_is_checked():
    declared = declare(lambda: Unseeded(1.0))
    found = judged(declared, traced)
    assert not found.failures
    assert first(found, "check", "kind", "status") == ("error", "unrepeatable", "incomplete")
    assert ("structure", "dtype") in kinds(judged(declared, planted(lambda f, x: f(x).double())))


def test_only_state_and_not_chance_makes_golden_repeat_the_calls():
    class Drifting(Unseeded):
        calls = 0

        @torch.compiler.disable
        def noise(self, x):
            self.calls += 1
            return super().noise(x) + 10 * self.calls

    chance, state = (trial(declare(lambda cls=cls: cls(1e-6)), traced) for cls in (Unseeded, Drifting))
    assert (chance.judgement.findings, state.judgement.findings) == ([], [])
    assert (chance.setup.reference.golden.plan, state.setup.reference.golden.plan) == ([], [1, 2])


def test_a_small_spread_between_runs_counts_as_noise():
    declared = declare(lambda: Unseeded(1e-5))
    assert not judged(declared, traced).findings
    assert judged(declared, planted(lambda f, x: f(x) + 1e-3)).failures


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_result_that_is_zero_but_for_rounding_raises_no_alarm(dtype):
    def residue(x):
        return (x - x.mean(-1, keepdim=True)).sum(-1)

    declared = declare(lambda: residue, lambda: [(3 + torch.randn(1, 70)).to(dtype) for _ in range(4)])
    assert not judged(declared, planted(lambda f, x: f(x.flip(-1).double()).to(dtype))).findings
    assert judged(declared, planted(lambda f, x: f(x) + 100)).failures


def running_sum(x):
    return torch.from_numpy(x.numpy().cumsum(0)[-1])


def test_adding_in_another_order_raises_no_alarm():
    declared = declare(lambda: lambda x: x.sum(0), lambda: [torch.rand(4000, 2000)])
    found = judged(declared, planted(lambda f, x: (f(x), running_sum(x))[1]))
    assert not found.findings
    assert judged(declared, planted(lambda f, x: f(x) * 1.00002)).failures


def test_nor_does_it_inside_a_norm():
    def by_running_sums(f, x):
        f(x)
        centred = x - running_sum(x[0].T)[:, None] / 4000
        return centred * (running_sum(centred[0].square().T)[:, None] / 4000 + 1e-5).rsqrt()

    declared = declare(lambda: nn.InstanceNorm1d(32), lambda: [1 + torch.rand(1, 32, 4000)])
    assert not judged(declared, planted(by_running_sums)).findings
    assert judged(declared, planted(lambda f, x: f(x) + 1e-4)).failures


def test_nor_in_the_gradients_of_a_batch_norm():
    def model():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1))

    assert not judged(declare(model, lambda: [torch.randn(8, 3, 32, 32)], gradients=True), inductor()).findings


def test_an_output_much_smaller_than_its_inputs_is_judged_at_its_own_size():
    declared = declare(lambda: lambda x: (x / 100).softmax(-1), lambda: [(255 * torch.rand(8, 100)).bfloat16()])
    assert not judged(declared, traced).findings
    assert judged(declared, planted(lambda f, x: f(x) * 1.05)).failures


def test_a_variants_bounds_replace_those_of_the_class():
    declared = declare(bounds=Bounds(max=0), golden=lambda self, device: None)
    off = planted(lambda f, x: f(x) + 1e-3)
    assert judged(declared, off).failures
    assert not judged(declared, Variant(off, bounds=Bounds(max=0.01))).findings


def test_the_fp32_loss_of_a_bf16_model_is_held_to_its_own_noise():
    class Loss(nn.Linear):
        def forward(self, x):
            return super().forward(x).float().square().mean()

    declared = declare(lambda: Loss(64, 64).bfloat16(), lambda: [torch.randn(512, 64).bfloat16() for _ in range(8)])

    def otherwise_rounded(model, example):
        return traced(lambda x: (x @ model.weight.T + model.bias).float().square().mean())

    assert not judged(declared, otherwise_rounded).findings
    assert kinds(judged(declared, planted(lambda compiled, x: compiled(x) * 1.003))) == {("error", "values")}


def test_a_weight_that_is_updated_without_a_gradient_is_compared_whole():
    class Averaging(nn.Linear):
        def __init__(self):
            super().__init__(16, 16)
            self.average = nn.Parameter(torch.randn(512, 256))

        def forward(self, x):
            with torch.no_grad():
                self.average.mul_(0.99)
            return super().forward(x)

    def stray(compiled, x):
        result = compiled(x)
        compiled.average.data[3, 7] = 1e6
        return result

    declared = declare(Averaging, gradients=True)
    assert not judged(declared, traced).findings
    assert first(judged(declared, planted(stray)), "kind", "path") == ("state", "parameter average")


def test_a_write_that_the_sample_of_a_trainable_weight_misses_is_caught():
    def stray(compiled, x):
        result = compiled(x)
        compiled.weight.data[0, 1] += 1
        return result

    declared = declare(lambda: nn.Linear(16, 4096), gradients=True)
    assert ("state", "parameter weight") in [
        (each.kind, each.path) for each in judged(declared, planted(stray)).failures
    ]
