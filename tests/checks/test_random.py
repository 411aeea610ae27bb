"""A random model: values on a build that follows eager's streams, and all else on the build that ships."""

import pytest
import torch
from torch import nn
from torch._inductor import config
from trials import caveats, declare, first, judged, kinds, planted, traced

from torchqual import inductor


def sample(x, noise=torch.randn_like):
    return {"mean": x.tanh(), "sample": x.tanh() + noise(x)}


def shipping(function):
    """As Inductor: `function` is what it generates, unless it is told to draw as eager does."""

    def build(model, example):
        return traced(model if config.fallback_random else lambda x: (torch.rand(1), function(x))[1])

    return build


SAMPLER = declare(lambda: sample, lambda: [torch.randn(32, 16)])


def test_inductors_own_dropout_qualifies_with_a_caveat():
    found = judged(declare(lambda: nn.Dropout(0.5), lambda: [torch.randn(8, 16)]), inductor())
    assert (kinds(found), caveats(found)) == (set(), {"random_draws"})
    assert found.measured


@pytest.mark.internals
def test_draws_keep_their_order_though_inductor_would_gain_by_another():
    def branches(x):
        early, first, second = x.sin(), torch.randn(4, 4), torch.rand(8, 16)
        return early, early + second, first

    assert not judged(declare(lambda: branches, lambda: [torch.randn(8, 16)]), inductor()).findings


def test_other_numbers_from_the_same_distribution_are_fine():
    found = judged(SAMPLER, shipping(sample))
    assert (kinds(found), "random_draws" in caveats(found)) == (set(), True)


FROZEN = torch.randn(32, 16)


@pytest.mark.parametrize(
    ("noise", "expected"),
    [
        (lambda x: torch.randn_like(x).double(), ("structure", "dtype")),
        (lambda x: torch.randn_like(x).log(), ("finite", "non-finite")),
        (lambda x: torch.randn_like(x) + 0 * x.mul_(2), ("side_effects", "mutation")),
        (lambda x: 1.3 * torch.randn_like(x), ("error", "distribution")),
        (lambda x: torch.randn_like(x) + 0.25, ("error", "distribution")),
        (lambda x: torch.randn_like(x) - x.tanh(), ("error", "distribution")),
        (lambda x: torch.randn_like(x).sign(), ("error", "distribution")),
        (lambda x: torch.randn_like(x[:1]), ("error", "distribution")),
        (lambda x: FROZEN, ("error", "distribution")),
    ],
    ids=["dtype", "nan", "mutation", "wider", "shifted", "no signal", "coin", "shared by rows", "frozen"],
)
def test_a_fault_of_the_build_that_ships_fails(noise, expected):
    assert expected in kinds(judged(SAMPLER, shipping(lambda x: sample(x, noise))))


def test_its_output_that_is_not_random_is_compared_by_value():
    found = judged(SAMPLER, shipping(lambda x: sample(x) | {"mean": x.tanh() * 1.001}))
    assert first(found, "kind", "path") == ("values", "output['mean']")


def test_a_shape_that_depends_on_the_draw_raises_no_alarm():
    def kept(x):
        return x[torch.rand(len(x)) < 0.5]

    assert not judged(declare(lambda: kept, lambda: [torch.randn(64, 16)]), shipping(kept)).findings


def test_a_gradient_that_is_random_in_only_a_few_rows_raises_no_alarm():
    def build(model, example):
        return shipping(model)(model, example)

    def model():
        return nn.Sequential(nn.Embedding(3000, 16), nn.Dropout(0.1))

    assert not judged(declare(model, lambda: [torch.tensor([5, 6, 8])], gradients=True), build).findings


def test_a_wrong_distribution_of_gradients_fails():
    def dropped(x):
        return nn.functional.dropout(x, 0.25)

    def unscaled_backward(x):
        y = dropped(x)
        return 0.75 * y + 0.25 * y.detach()

    declared = declare(lambda: dropped, lambda: [torch.randn(16, 16)], gradients=True)
    assert not judged(declared, shipping(dropped)).findings
    assert kinds(judged(declared, shipping(unscaled_backward))) == {("gradients", "distribution")}


def test_a_small_fault_of_both_builds_shows_in_the_values():
    assert kinds(judged(declare(lambda: nn.Dropout(0.5)), planted(lambda f, x: f(x) * 1.01))) == {("error", "values")}


@torch.library.custom_op("toys::fused_attention", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def fused_attention(x: torch.Tensor, dropout_p: float, order: int) -> torch.Tensor:
    return x * (torch.rand(x.shape) > dropout_p).roll(order, 0) / (1 - dropout_p)


fused_attention.register_fake(lambda x, dropout_p, order: torch.empty_like(x))


def test_attention_kernels_that_draw_other_masks_are_compared_as_plain_attention():
    """As on a GPU, where a compiled model may get another attention kernel than eager."""

    def attend(x, order=0, gain=1.0):
        fused = torch.backends.cuda.flash_sdp_enabled()
        return gain * (fused_attention(x, 0.2, order) if fused else nn.functional.dropout(x, 0.2)).tanh()

    declared = declare(lambda: attend, lambda: [torch.randn(32, 16)])
    right = judged(declared, lambda model, example: traced(lambda x: attend(x, 1)))
    assert (right.findings, caveats(right)) == ([], {"random_draws"})
    assert kinds(judged(declared, lambda model, example: traced(lambda x: attend(x, 1, 1.001)))) == {
        ("error", "values")
    }


def test_a_stream_that_cannot_be_aligned_is_incomplete():
    found = judged(declare(lambda: nn.Dropout(0.5)), planted(lambda f, x: (torch.rand(1), f(x))[1]))
    assert (found.failures, kinds(found)) == ([], {("error", "random")})


def test_noise_that_the_pipeline_draws_needs_no_second_build():
    builds = []
    declared = declare(run=lambda self, model, x: model(x + torch.randn_like(x)))
    found = judged(declared, lambda model, example: builds.append(1) or inductor(backend="eager")(model, example))
    assert (kinds(found), caveats(found), builds) == (set(), set(), [1])
