"""Checks 1 to 6: each kind of fault is planted, and must be named."""

import itertools
import os
import re

import pytest
import torch
from torch import nn
from trials import Net, declare, judged, planted, said, traced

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
        (untouched, "compiled_code_ran not compiled: call 1, no torch.compile graph"),
        (compiled_but_unused, "compiled_code_ran not compiled: call 1"),
        (compiled_decoy, "compiled_code_ran not compiled: compiled code ran, but so did all"),
        (compiled_once, "compiled_code_ran not compiled: call 2"),
        (planted(lambda f, x: f(x) + 1e-3), "error values: call 1, output: "),
        (planted(lambda f, x: f(x)[None]), "structure shape: call 1"),
        (planted(lambda f, x: f(x).double()), "structure dtype: call 1"),
        (planted(lambda f, x: (f(x),)), "structure structure: call 1"),
        (planted(lambda f, x: f(x).log()), "finite non-finite: call 1"),
        (planted(lambda f, x: (f(x), x.mul_(2))[0]), "side_effects mutation: call 1, argument 0: the candidate wrote"),
        (planted(lambda f, x: x.copy_(f(x))), "side_effects aliasing: call 1, output: shares memory with argument 0"),
        (reusing, "side_effects aliasing: call 1, output: is overwritten by a later call"),
        (stale, "Call 1 is right; likely cause: a stale graph"),
        (drifting_weights, "side_effects state: parameter 0.bias: the candidate changed it"),
        (planted(lambda f, x: 1 / 0), "compiled_code_ran error: call 1, raised ZeroDivisionError"),
    ],
)
def test_planted_fault_is_named(build, expected):
    found = judged(Net, build)
    assert found.failures
    assert expected in said(found)


@pytest.mark.parametrize("build", [traced, planted(lambda f, x: f(x).clone()), Variant(reusing, reuses_outputs=True)])
def test_correct_variant_has_no_finding(build):
    assert said(judged(Net, build)) == ""


@pytest.mark.parametrize(
    "build",
    [lambda model, example: torch.compile(model), inductor(), pytest.param(aoti(), marks=pytest.mark.slow)],
    ids=["raw", "inductor", "aoti"],
)
def test_real_compile_has_no_finding(build):
    found = judged(declare(lambda: Net().model("cpu").bfloat16(), lambda: [torch.randn(8, 16).bfloat16()]), build)
    assert said(found) == ""
    assert found.measured[0][2].noise > 0


def test_falling_back_past_the_recompile_limit_is_no_pass():
    kind = declare(inputs=lambda: [torch.randn(rows, 16) for rows in range(2, 13)])
    found = judged(kind, inductor(backend="eager", dynamic=False))
    assert "not compiled: call 9, fell back to eager" in said(found)


def test_operators_that_are_only_traced_do_not_count_as_eager():
    def recompiling(model, example):
        calls, compiled = itertools.count(), torch.compile(lambda x, _: model(x) * len(_) ** 0, backend="eager")
        return lambda x: compiled(x, "x" * next(calls))

    assert said(judged(Net, recompiling)) == ""


def test_a_compiled_reference_is_no_pass():
    assert "the eager side ran compiled code" in said(judged(declare(lambda: traced(nn.Linear(16, 2))), untouched))


def test_a_layout_that_is_misread_is_named():
    kind = declare(inputs=lambda: [torch.randn(16, 16), torch.randn(16, 16).T])
    found = judged(kind, planted(lambda f, x: f(x.as_strided((16, 16), (16, 1)))))
    assert "likely cause: layout, as argument 0 has other strides" in said(found)


def test_a_baked_in_scalar_is_named():
    kind = declare(lambda: torch.clamp_max, lambda: [(torch.randn(50), 0.5), (torch.randn(50), 0.1)])
    assert "a stale graph on a later call, as argument 1" in said(judged(kind, planted(lambda f, x, _: f(x, 0.5))))


def test_a_fault_at_one_shape_is_not_put_down_to_a_stale_graph_alone():
    kind = declare(inputs=lambda: [torch.randn(32, 16), torch.randn(21, 16)])
    found = judged(kind, planted(lambda f, x: f(x) + len(x) % 2))
    assert "argument 0 is dynamic; or a fault that only this shape shows" in said(found)


def test_a_lost_write_to_an_argument_fails():
    kind = declare(lambda: lambda x: x.mul_(2).sum())
    assert said(judged(kind, traced)) == ""
    assert "eager wrote to it, and the candidate did not" in said(judged(kind, planted(lambda f, x: f(x.clone()))))


def test_a_wrong_write_to_an_argument_fails():
    kind = declare(lambda: lambda x: x.mul_(2).sum())
    assert "mutation: call 1, argument 0: values" in said(judged(kind, planted(lambda f, x: (f(x), x.add_(1))[0])))


def test_overlapping_arguments_stay_overlapping():
    def inputs():
        base = torch.randn(9)
        return [(torch.randn(8), torch.randn(8)), (base[1:], base[:-1])]

    kind = declare(lambda: lambda a, b: a.mul_(2) + b, inputs)
    assert said(judged(kind, traced)) == ""
    assert "overlap in memory" in said(judged(kind, planted(lambda f, a, b: f(a, b.clone()))))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        return x.sin()


def test_a_frozen_buffer_fails():
    assert said(judged(declare(Counting), traced)) == ""
    found = judged(declare(Counting), lambda model, example: traced(lambda x: x.sin()))
    assert "side_effects state: call 1, buffer steps" in said(found)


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
    kind = declare(inputs=lambda: [torch.randn(8, 16, requires_grad=True)], gradients=True)
    assert said(judged(kind, inductor(backend="aot_eager"))) == ""
    found = judged(kind, planted(fault))
    assert {each.check for each in found.failures} == {"gradients"}
    assert expected in said(found)


def test_dropout_is_compared_under_aligned_streams():
    kind = declare(lambda: nn.Dropout(0.5))
    assert said(judged(kind, inductor())) == ""
    assert "failed error values" in said(judged(kind, planted(lambda f, x: f(x) * 1.01)))


def test_another_random_stream_is_incomplete():
    found = judged(declare(lambda: nn.Dropout(0.5)), planted(lambda f, x: (torch.rand(1), f(x))[1]))
    assert not found.failures
    assert "incomplete error random" in said(found)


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
    kind = declare(lambda: Unseeded(1.0))
    found = judged(kind, traced)
    assert not found.failures
    assert "incomplete error unrepeatable" in said(found)
    assert "failed structure dtype" in said(judged(kind, planted(lambda f, x: f(x).double())))


def test_a_small_spread_between_runs_counts_as_noise():
    kind = declare(lambda: Unseeded(1e-5))
    assert said(judged(kind, traced)) == ""
    assert judged(kind, planted(lambda f, x: f(x) + 1e-3)).failures


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_result_that_is_zero_but_for_rounding_raises_no_alarm(dtype):
    def residue(x):
        return (x - x.mean(-1, keepdim=True)).sum(-1)

    kind = declare(lambda: residue, lambda: [(3 + torch.randn(1, 70)).to(dtype) for _ in range(4)])
    assert said(judged(kind, planted(lambda f, x: f(x.flip(-1).double()).to(dtype)))) == ""
    assert judged(kind, planted(lambda f, x: f(x) + 100)).failures


def running_sum(x):
    return torch.from_numpy(x.numpy().cumsum(0)[-1])


def test_adding_in_another_order_raises_no_alarm():
    kind = declare(lambda: lambda x: x.sum(0), lambda: [torch.rand(4000, 2000)])
    found = judged(kind, planted(lambda f, x: (f(x), running_sum(x))[1]))
    assert said(found) == ""
    assert "also sampled" in found.notes[-1]
    assert judged(kind, planted(lambda f, x: f(x) * 1.00002)).failures


def test_nor_does_it_inside_a_norm():
    def by_running_sums(f, x):
        f(x)
        centred = x - running_sum(x[0].T)[:, None] / 4000
        return centred * (running_sum(centred[0].square().T)[:, None] / 4000 + 1e-5).rsqrt()

    kind = declare(lambda: nn.InstanceNorm1d(32), lambda: [1 + torch.rand(1, 32, 4000)])
    assert said(judged(kind, planted(by_running_sums))) == ""
    assert judged(kind, planted(lambda f, x: f(x) + 1e-4)).failures


def test_nor_in_the_gradients_of_a_batch_norm():
    def model():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1))

    assert said(judged(declare(model, lambda: [torch.randn(8, 3, 32, 32)], gradients=True), inductor())) == ""


def test_an_output_much_smaller_than_its_inputs_is_judged_at_its_own_size():
    kind = declare(lambda: lambda x: (x / 100).softmax(-1), lambda: [(255 * torch.rand(8, 100)).bfloat16()])
    assert said(judged(kind, traced)) == ""
    assert judged(kind, planted(lambda f, x: f(x) * 1.05)).failures


def test_no_output_proves_nothing():
    assert "incomplete error no output" in said(
        judged(declare(run=lambda self, model, x: model(x).sum() and None), traced)
    )


def test_a_variants_bounds_replace_those_of_the_class():
    kind = declare(bounds=Bounds(max=0), golden=lambda self, device: None)
    off = planted(lambda f, x: f(x) + 1e-3)
    assert judged(kind, off).failures
    assert said(judged(kind, Variant(off, bounds=Bounds(max=0.01)))) == ""


def test_the_fp32_loss_of_a_bf16_model_is_held_to_its_own_noise():
    class Loss(nn.Linear):
        def forward(self, x):
            return super().forward(x).float().square().mean()

    kind = declare(lambda: Loss(64, 64).bfloat16(), lambda: [torch.randn(512, 64).bfloat16() for _ in range(8)])

    def otherwise_rounded(model, example):
        return traced(lambda x: (x @ model.weight.T + model.bias).float().square().mean())

    assert not judged(kind, otherwise_rounded).findings
    assert "failed error values" in said(judged(kind, planted(lambda compiled, x: compiled(x) * 1.003)))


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

    kind = declare(Averaging, gradients=True)
    assert not judged(kind, traced).findings
    assert re.search(r"parameter average: .* at \[3, 7\]", said(judged(kind, planted(stray))))


def test_a_write_that_the_sample_of_a_trainable_weight_misses_is_caught():
    def stray(compiled, x):
        result = compiled(x)
        compiled.weight.data[0, 1] += 1
        return result

    kind = declare(lambda: nn.Linear(16, 4096), gradients=True)
    assert "parameter weight: the candidate changed it" in said(judged(kind, planted(stray)))
