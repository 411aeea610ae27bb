"""Models and pipelines as people write them: state, hooks, wrappers, containers and training steps."""

import collections
import functools

import pytest
import torch
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.nn.attention.flex_attention import flex_attention
from trials import CPU, Net, declare, first, judged, kinds, planted, traced

from torchqual import Example, aoti, inductor
from torchqual._compat.inductor import inductor_fingerprint, inductor_settings
from torchqual._util.errors import DeclarationError
from torchqual._util.tree import replace_tensors

QUICK = inductor(backend="eager")


def mlp():
    return Net().model(CPU)


@pytest.mark.parametrize(
    "function",
    [lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), lambda x: flex_attention(*[x[None, None]] * 3)],
    ids=["cond", "flex_attention"],
)
def test_dynamo_inside_an_eager_operator_is_no_evidence(function):
    declared = declare(lambda: function)
    assert kinds(judged(declared, lambda model, example: model)) == {("compiled_code_ran", "not compiled")}
    assert not judged(declared, traced).findings


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def __call__(self):
        return self.tensor


@pytest.mark.parametrize("wrap", [lambda y: collections.deque([y]), lambda y: {0: y}.values(), Holder])
def test_tensors_in_any_container_are_compared(wrap):
    declared = declare(run=lambda self, model, x: wrap(model(x)))
    assert not judged(declared, traced).findings
    assert kinds(judged(declared, planted(lambda f, x: f(x) * 1.00002))) == {("error", "values")}


def test_an_overwritten_array_is_seen():
    out, declared = torch.empty(8, 16), declare(run=lambda self, model, x: model(x).numpy())
    assert not judged(declared, traced).findings
    assert kinds(judged(declared, planted(lambda f, x: out.copy_(f(x))))) == {("side_effects", "aliasing")}


def test_outputs_inside_a_cache_object_can_be_copied():
    tensor = torch.ones(2)
    copied, holder = replace_tensors(torch.clone, (tensor, Holder(tensor)))
    assert all(each is not tensor and torch.equal(each, tensor) for each in (copied, holder.tensor))


class Remembering(nn.Module):
    """Its state is written by `forward` and by a hook, and read and cleared by the pipeline."""

    def __init__(self):
        super().__init__()
        self.net, self.last, self.features = mlp(), 0, []
        self.net[1].register_forward_hook(lambda module, args, out: self.features.append(out))

    def forward(self, x):
        self.features = []
        self.last = self.net(x + self.last)
        return self.last, self.features[0]


def remembering(self, model, x):
    model.last = 0
    return model(x), model(x), model.last, model.features


@pytest.mark.parametrize("build", [QUICK, traced, lambda model, example: traced(model.forward)])
def test_attribute_state_is_one_and_the_same_for_hooks_and_the_pipeline(build):
    assert not judged(declare(Remembering, run=remembering), build).findings


def test_a_stand_in_leaves_the_originals_state_alone():
    model = Remembering()
    QUICK(model, Example())(torch.ones(16))
    assert (model.last, model.features) == (0, [])


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8, 16))

    def forward(self, x):
        return self.total.add_(x).tanh()


def test_a_reset_that_does_not_reach_a_package_fails():
    declared = declare(Averaging, reset=lambda self, model: model.total.zero_())
    assert not judged(declared, QUICK).findings
    assert first(judged(declared, aoti()), "check", "call", "repeat", "cause") == ("error", 1, 1, "reset")


def test_the_fp32_part_of_a_16_bit_model_is_judged_as_fp32():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(1000, 16).bfloat16(), mlp()

        def forward(self, ids):
            return self.head(self.table(ids).float())

    declared = declare(Mixed, lambda: [torch.randint(1000, (64,))])
    assert not judged(declared, planted(lambda f, x: f(x) * 1.000002)).findings
    assert judged(declared, planted(lambda f, x: f(x).bfloat16().float())).failures


def test_a_cached_model_is_left_in_its_own_dtype():
    load = functools.cache(mlp)
    assert not judged(declare(load), QUICK).findings
    assert load()[0].weight.dtype == torch.float32


def test_a_lazy_model_is_refused():
    with pytest.raises(DeclarationError, match="is lazy; call the model once"):
        judged(declare(lambda: nn.LazyLinear(4)), QUICK)


class Flipped(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


def test_input_gradients_are_compared_without_being_asked_for():
    found = judged(declare(gradients=True), planted(lambda f, x: f(Flipped.apply(x))))
    assert first(found, "kind", "path") == ("gradient", "gradient of argument 0")


def test_an_input_that_is_written_to_needs_no_gradient():
    assert not judged(declare(gradients=True, run=lambda self, model, x: model(x.mul_(2))), QUICK).findings


class Pipeline:
    def __init__(self):
        self.net = mlp()

    def __call__(self, x):
        return self.net(x)


def closure():
    net = mlp()
    return lambda x: net(x)


@pytest.mark.parametrize("model", [Pipeline, closure])
def test_the_weights_of_a_plain_callable_are_found(model):
    found = judged(declare(model, gradients=True), planted(lambda f, x: Flipped.apply(f(x))))
    assert "gradient of parameter net.0.weight" in {each.path for each in found.failures}


def test_a_variant_may_compile_a_part_of_a_plain_callable():
    def build(model, example):
        model.net = traced(model.net)
        return model

    assert not judged(declare(Pipeline), build).findings


def adam_step(self, model, x):
    self.optimiser = getattr(self, "optimiser", None) or torch.optim.AdamW(model.parameters())
    loss = model(x).square().mean()
    loss.backward()
    self.optimiser.step()
    self.optimiser.zero_grad()
    return loss


def test_a_usual_training_step_is_judged_by_its_gradients():
    def model():  # the first bias has no effect, so Adam steps on rounding alone
        return nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4))

    declared = declare(model, run=adam_step, gradients=True)
    assert not judged(declared, inductor(backend="aot_eager_decomp_partition")).findings
    assert ("gradient", 1) in {
        (each.kind, each.call) for each in judged(declared, planted(lambda f, x: Flipped.apply(f(x)))).failures
    }


def test_training_still_shows_a_wrong_buffer_and_a_gradient_that_should_be_zero():
    def model():
        return nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4))

    def drifting(model, example):
        compiled = traced(model)
        return lambda x: (model[1].running_var.mul_(2 if model[1].num_batches_tracked else 1), compiled(x))[1]

    def leaking(model, example):
        model[0].bias.register_hook(lambda gradient: gradient + 1e-3)
        return traced(model)

    declared = declare(model, run=adam_step, gradients=True)
    assert first(judged(declared, drifting), "kind", "call", "path") == ("state", 2, "buffer 1.running_var")
    assert (1, "gradient of parameter 0.bias") in {
        (each.call, each.path) for each in judged(declared, leaking).failures
    }


class Pass(CustomGraphPass):
    def __init__(self, version):
        self.version = version

    def __call__(self, graph):
        pass

    def uuid(self):
        return self.version


def test_a_package_key_follows_custom_passes():
    def key(custom):
        with inductor_settings({"post_grad_custom_post_pass": custom}):
            return inductor_fingerprint()

    assert key(Pass(1)) == key(Pass(1)) != key(Pass(2))
    assert key(print) != key(print)
    assert inductor_fingerprint() == inductor_fingerprint()
