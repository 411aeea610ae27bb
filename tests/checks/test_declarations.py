"""The members of a declaration, and the messages for wrong ones."""

import itertools

import pytest
import torch
from torch import nn
from trials import CPU, Net, caveats, declare, first, judged, kinds, planted, traced, trial

from torchqual import aoti, inductor
from torchqual._util.errors import DeclarationError
from torchqual.declare.declaration import check_declaration
from torchqual.declare.subject import Subject
from torchqual.record.reference import record_reference
from torchqual.record.replay import with_replay

QUICK = inductor(backend="eager")


class Coder(nn.Module):
    scale = 3

    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(16, 16), nn.Linear(16, 4)

    def decode(self, x, *, shift=0):
        return self.head(self.encoder(x)) + shift


@pytest.mark.parametrize("target", ["decode", "head"])
def test_a_target_is_compiled_and_other_attributes_stay(target):
    declared = declare(Coder, target=target, run=lambda self, model, x: model.decode(x) * model.scale)
    assert not judged(declared, QUICK).findings


def test_compiling_another_method_than_the_one_that_runs_is_no_pass():
    assert kinds(judged(declare(Coder, target="decode"), traced)) == {("compiled_code_ran", "not compiled")}


def test_inputs_may_be_keywords():
    declared = declare(Coder, lambda: [{"x": torch.randn(2, 16), "shift": 1}], target="decode")
    assert not judged(declared, QUICK).findings


def test_the_example_is_the_pipelines_first_call_and_advances_no_state():
    seen = []

    def run(self, model, x):
        self.count = getattr(self, "count", 0) + 1
        return model(x[:2] * 0 + self.count)

    assert not judged(declare(run=run), lambda model, example: (seen.append(example), traced(model))[1]).findings
    assert torch.equal(seen[0].args[0], torch.ones(2, 16))


def rollout(self, model, x):
    for _ in range(4):
        x = model(x)
    return x


def test_an_eager_step_within_a_pipeline_is_no_pass():
    def every_other(model, example):
        sides = itertools.cycle([traced(model), model])
        return lambda x: next(sides)(x)

    found = trial(declare(run=rollout), every_other)
    assert first(found.judgement, "kind", "call") == ("not compiled", 1)
    assert found.started.recording.calls[0].evidence.eager_target_calls == {"forward": [2, 4]}


def test_replay_feeds_the_candidate_eagers_calls(tmp_path):
    subject = with_replay(Subject(declare(run=rollout, replay=True), CPU), tmp_path)
    given = []
    found = judged(subject, planted(lambda f, x: (given.append(x), f(x) + 1)[1]))
    assert len(found.measured) == 12
    assert len(found.failures) == 12
    with torch.no_grad():
        assert torch.equal(given[1], subject.side().model(given[0]))


def test_golden_runs_at_higher_precision_on_the_rounded_weights():
    declared = declare(lambda: nn.Linear(16, 4).bfloat16(), lambda: [torch.randn(2, 16).bfloat16()])
    subject = Subject(declared, CPU)
    side = subject.side()
    expected = side.model.float()(side.calls()[0][0][0].float())
    assert torch.equal(record_reference(subject).golden.calls[0].outputs["output"], expected)


def test_a_hard_coded_dtype_does_not_cost_the_golden():
    class Casting(nn.Linear):
        def forward(self, x):
            return super().forward(x.bfloat16())

    reference = record_reference(Subject(declare(lambda: Casting(16, 4).bfloat16()), CPU))
    assert reference.golden.calls[0].outputs["output"].dtype == torch.float32
    assert len(reference.notes) == 1


def test_without_golden_the_default_limits_still_catch_a_fault():
    declared = declare(golden=lambda self, device: None)
    assert (judged(declared, QUICK).findings, caveats(judged(declared, QUICK))) == ([], {"no_golden"})
    found = judged(declared, planted(lambda f, x: f(x) + 1e-3))
    assert (kinds(found), found.measured[0].output.nearest.basis) == ({("error", "values")}, "direct")


def differing_weights():
    model = nn.Linear(16, 2)
    model.bias.data += next(COUNT)
    return model


def shuffled_rows():
    model = nn.Linear(16, 4096)
    model.weight.data = model.weight.data.roll(next(COUNT), 0)
    return model


COUNT = itertools.count()


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (declare(inputs=list), "gave no inputs"),
        (declare(inputs=lambda: torch.ones(3, 16)), "`inputs` gave a Tensor; give a list"),
        (declare(inputs=lambda: [["a cat", "a dog"]]), "input 1 is a list"),
        (declare(inputs=lambda: itertools.repeat(torch.ones(16))), "more than 10000 calls"),
        (declare(inputs=lambda: [torch.ones(16) * next(COUNT)]), "`inputs` gave different inputs"),
        (declare(differing_weights), r"`model` gave different weights on two calls \(bias"),
        (declare(shuffled_rows), r"`model` gave different weights on two calls \(weight, 1 in all"),
        (declare(lambda: None), "`model` returned None"),
        (declare(target="decode"), "Sequential has no attribute 'decode'"),
        (declare(run=lambda self, model, x: x), "the pipeline never called the model"),
    ],
)
def test_a_wrong_model_or_input_says_how_to_mend_it(declared, message):
    with pytest.raises(DeclarationError, match=message):
        record_reference(Subject(declared, CPU))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"variants": {}}, "give a dict"),
        ({"variants": [traced]}, "give a dict"),
        ({"variants": {"v": "inductor"}}, "not callable"),
        ({"variants": {"v": aoti}}, r"call the recipe: aoti\(\), not aoti"),
        ({"variants": {"v": lambda model: model}}, r"cannot be called with \(model, example\)"),
        ({"bounds": 0.1}, "`bounds` is 0.1; give a Bounds"),
        ({"min_speedup": 0}, "a positive number"),
        ({"carried_caches": "folder"}, "a tuple from"),
    ],
)
def test_a_wrong_member_says_how_to_mend_it(members, message):
    with pytest.raises(DeclarationError, match=message):
        check_declaration(declare(**{"variants": {"v": traced}} | members), "v")


@pytest.mark.parametrize(
    ("build", "message"), [(lambda model, example: None, "returned None"), (lambda model, example: aoti(), "apply it")]
)
def test_a_variant_that_returns_no_model_says_so(build, message):
    with pytest.raises(DeclarationError, match=message):
        judged(Net, build)


def test_labels_hide_no_error_with_replay_or_without(tmp_path):
    labels, off = {"run": lambda self, model, x: model(x).argmax(-1)}, planted(lambda f, x: f(x) + 1e-3)
    assert first(judged(declare(**labels), off), "kind", "path") == ("values", "forward() from step 1")
    seen = judged(with_replay(Subject(declare(**labels, replay=True), CPU), tmp_path), off)
    assert (kinds(seen), caveats(seen)) == ({("error", "values")}, set())
