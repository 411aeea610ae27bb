import logging
import weakref
from types import SimpleNamespace

import pytest
import torch
from gated_models import INPUTS, WEIGHT_BYTES, service_model
from torch import nn

from torchqual import (
    Bounds,
    Bucket,
    DeclarationError,
    Dispatcher,
    GateError,
    Lossy,
    Package,
    PackageError,
    Variant,
    aoti,
    buckets,
    fp8,
    inductor,
    startup_gate,
)
from torchqual._util.files import write_pickle
from torchqual.findings import CheckId, Kind
from torchqual.gate import startup, worker
from torchqual.recipes.packages.runner import Runner

pytestmark = pytest.mark.xdist_group("gate")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("packages")


@pytest.fixture
def gate(cache, monkeypatch):
    """The gate with its worker in this process."""

    def run_here(module, folder, log, **_):
        write_pickle(folder / "result", worker.validate(folder))

    monkeypatch.setattr(startup, "run_module", run_here)
    return lambda model, inputs=INPUTS, **options: startup_gate(model, inputs, cache=cache, **options)


def kinds(result):
    assert result.backend == "eager"
    return {finding.kind for finding in result.findings}


def assert_untouched(model):
    assert "forward" not in vars(model)
    assert model.calls == 0
    torch.testing.assert_close(model.state_dict(), service_model().state_dict(), rtol=0, atol=0)


def test_it_swaps_and_frees_the_weights_though_a_mask_holds_minus_infinity(gate, cache, caplog):
    caplog.set_level(logging.INFO, "torchqual.gate")
    model = service_model()
    weights = [weakref.ref(tensor) for tensor in (model.first.weight, model.order)]
    built_before = any(cache.glob("*.pt2"))
    result = gate(model, strict=True)
    assert (result.backend, result.reused, result.released_bytes) == ("aoti", built_before, WEIGHT_BYTES)
    assert (type(model.forward), model.forward.loaded, result.package.parent) == (Package, True, cache)
    assert [ref() for ref in weights] == [None, None]
    assert next(model.parameters()).dtype == torch.float32
    torch.testing.assert_close(model(*INPUTS[1]), service_model()(*INPUTS[1]))
    torch.testing.assert_close(model.forward.state(), {"seen": 1 + INPUTS[1][0].sum(0)})  # and none of the worker's
    assert str(result.package) in caplog.text
    assert startup_gate(model, INPUTS).package == result.package
    for empty in (
        model.state_dict,
        model.first.state_dict,
        lambda: model.load_state_dict(service_model().state_dict()),
    ):
        with pytest.raises(PackageError):
            empty()


def test_a_worker_process_under_a_lease_finds_the_package_again(gate, cache):
    first, leased, model = gate(service_model(), strict=True), [], service_model()
    second = startup_gate(model, INPUTS, cache=cache, strict=True, lease=lambda step: leased.append(step) or step)
    assert (second.reused, second.package, len(leased)) == (True, first.package, 1)
    assert not model.forward.loaded


def test_a_package_that_is_wrong_on_a_later_call_is_not_swapped_in(gate):
    model = service_model("counts")
    assert Kind.VALUES in kinds(gate(model))
    assert_untouched(model)


def test_a_pipeline_that_returns_nothing_proves_nothing(gate):
    def sends(model, x, mask):
        model(x, mask)

    model = service_model()
    assert kinds(gate(model, run=sends)) == {Kind.NOTHING_COMPARED}
    assert_untouched(model)


def test_a_pipeline_that_returns_only_a_status_hides_no_wrong_package(gate):
    def reports(model, x, mask):
        model(x, mask)
        return "sent"

    def stale(model, example):
        return aoti()(service_model(), example)

    retrained = service_model()
    retrained.second.bias.data[2] += 1
    assert kinds(gate(retrained, run=reports, recipe=stale)) == {Kind.VALUES}
    assert gate(service_model(), run=reports, recipe=stale).backend == "aoti"


def test_a_pipeline_is_validated_without_the_weights_that_will_be_freed(gate):
    def reads_a_weight(model, x, mask):
        return model(x, mask) + model.first.weight.sum()  # which is zero, and no error, once it is freed

    model = service_model()
    assert kinds(gate(model, run=reads_a_weight)) == {Kind.VALUES}
    assert_untouched(model)
    gate(model, run=reads_a_weight, keep=["first"], strict=True)
    torch.testing.assert_close(reads_a_weight(model, *INPUTS[1]), reads_a_weight(service_model(), *INPUTS[1]))
    assert model.second.weight.numel() == 64  # tied to one that is kept
    assert model.second.bias.numel() == 0


def test_the_recipes_path_is_written_only_after_a_pass(gate, tmp_path):
    recipe = aoti(path=tmp_path / "shipped.pt2")
    assert kinds(gate(service_model("counts"), recipe=recipe))
    assert not (tmp_path / "shipped.pt2").exists()
    result = gate(service_model(), recipe=recipe, strict=True)
    assert (tmp_path / "shipped.pt2").read_bytes() == result.package.read_bytes()


def rounded(pipeline):
    """Like `fp8`, it replaces the weight of every linear layer that it finds."""
    for layer in (pipeline.part.layer, pipeline.head):
        layer.weight = nn.Parameter((layer.weight * 64).round() / 64)
    return pipeline


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x)


def piped(pipeline, x):
    return pipeline.head(pipeline.part(x))


def pipeline():
    torch.manual_seed(0)
    return SimpleNamespace(part=Part(), head=nn.Linear(8, 8))


def lossy_buckets(budget):
    return Variant(buckets({"two": Bucket(), "three": Bucket({"x": {0: 3}})}), lossy=Lossy(rounded, budget))


def test_a_lossy_step_with_buckets_is_swapped_in_with_one_copy_in_the_worker(gate, monkeypatch):
    x, model, wanted = INPUTS[1][0], pipeline(), rounded(pipeline())
    wanted.head = pipeline().head
    weights, runners, held = weakref.WeakSet(), weakref.WeakSet(), []

    def count():
        packaged = {id(runner.weights) for runner in runners}
        held.append(sum(layer.weight.numel() > 0 for layer in weights) + len(packaged))

    def restore(part, state):
        vars(part).update(state)
        weights.add(part.layer)
        count()

    def attach(runner, *args, attach=Runner.attach, **kwargs):
        attach(runner, *args, **kwargs)
        runners.add(runner)
        count()

    monkeypatch.setattr(Part, "__setstate__", restore)
    monkeypatch.setattr(Runner, "attach", attach)
    # No input reaches the second bucket, so eager runs again after the package was loaded.
    recipe = lossy_buckets(Bounds(relative_rms=0.1))
    result = gate(model, [x], recipe=recipe, target="part", run=piped, strict=True, lease=lambda step: step)
    assert max(held) == 1
    assert (type(model.part.forward), result.released_bytes) == (Dispatcher, (64 + 8) * 4)
    for batch in (x, torch.ones(3, 8)):
        torch.testing.assert_close(piped(model, batch), piped(wanted, batch))


def test_a_lossy_step_beyond_its_budget_is_not_built(gate):
    result = gate(pipeline(), [INPUTS[1][0]], recipe=lossy_buckets(Bounds(relative_rms=1e-4)), target="part", run=piped)
    assert [finding.check for finding in result.findings] == [CheckId.LOSSY_BUDGET]


@pytest.mark.parametrize("recipe", [inductor(), fp8(aoti())], ids=["no package", "other hardware"])
def test_a_recipe_that_cannot_serve_stays_eager(gate, recipe):
    assert kinds(gate(service_model(), recipe=recipe)) == {Kind.DECLARATION}


def test_a_crashed_worker_leaves_the_model_alone_and_strict_raises():
    model = service_model("abort")
    with pytest.raises(GateError, match="SIGABRT"):
        startup_gate(model, INPUTS, strict=True)
    assert_untouched(model)


def test_a_refused_lease_and_a_timeout_stay_eager():
    def no_quota(step):
        raise RuntimeError("no quota")

    model = service_model()
    assert "no quota" in startup_gate(model, INPUTS, lease=no_quota).reason
    assert kinds(startup_gate(model, INPUTS, timeout=0.1)) == {Kind.CRASH}
    assert_untouched(model)


def test_a_failure_during_the_swap_is_raised_even_without_strict(gate, monkeypatch):
    monkeypatch.setattr(startup, "release_memory", lambda: 1 / 0)
    with pytest.raises(GateError) as raised:
        gate(service_model())
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_the_environment_turns_it_off(monkeypatch):
    monkeypatch.setenv("TORCHQUAL_GATE", "0")
    model = service_model()
    assert startup_gate(model, INPUTS, strict=True).backend == "eager"
    assert_untouched(model)


@pytest.mark.parametrize(
    ("inputs", "options", "name"),
    [
        ([], {}, "inputs"),
        (INPUTS, {"keep": ["third"]}, "third"),
        (INPUTS, {"recipe": aoti(), "options": {}}, "options"),
    ],
)
def test_a_wrong_argument_is_named(inputs, options, name):
    with pytest.raises(DeclarationError, match=name):
        startup_gate(service_model(), inputs, **options)
