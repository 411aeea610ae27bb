"""cast, ONNX Runtime, external runtimes and rejected calls."""

import pickle

import pytest
import torch
from manual import example
from projects import UNTIMED, forked, qualify, write
from torch import nn
from trials import CPU, Net, caveats, declare, judged, kinds, planted, traced, trial

from torchqual import ContractError, DeclarationError, Example, OnnxModel, PackageError, Variant, cast, inductor, onnx
from torchqual.cli import main
from torchqual.judge import Judgement
from torchqual.report.serialise import read_report
from torchqual.trial.rejections import rejected

QUICK = inductor(backend="eager")
FAULTY = """
from torchqual import cast

class Wrong(Net):
    variants = {
        "too lossy": cast(torch.bfloat16, traced, budget=Bounds(relative_rms=1e-4)),
        "miscompiled": cast(torch.bfloat16, off_by(0.02)),
    }
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("project")


@pytest.fixture(scope="module")
def ran(folder):
    write(folder, FAULTY)
    (folder / "test_manual.py").write_text(example("runtimes.md", "Encoder") + example("pytest.md", "Lookup"))
    return qualify(folder, "-k", "[onnx] or ([mine] and restart) or not benchmark")


def test_the_manuals_examples_qualify(ran):
    assert [ran.verdicts[name] for name in ("bf16", "onnx", "mine", "jit")] == ["qualified"] * 4
    assert (ran.caveats("onnx"), ran.caveats("mine")) == (set(), {"external_runtime"})
    assert ran.check("jit", "rejected").status == "held"


def test_the_loss_of_a_cast_stays_apart_from_the_compilers_error(ran):
    result = ran.result("bf16")
    assert (result.precision, result.outputs[0].dtype, result.outputs[0].max) == ("bfloat16", "float32", 0)
    assert result.outputs[0].noise > 0 < result.lossy[0].max
    assert ran.kinds("too lossy") == {"lossy_budget": {"values"}}
    assert ran.kinds("miscompiled") == {"error": {"values"}}


def test_an_onnx_file_is_swept_restarted_and_kept(ran, folder):
    result = ran.result("onnx")
    assert (result.evidence.ran, result.startup.warm.same_bits) == (["onnx"], True)
    assert [span.greatest for span in result.ranges.values()] == [64]
    assert result.sweep.tried
    assert not result.latency.memory_counted
    assert any("CPUExecutionProvider" in note for note in result.notes)
    model = pickle.loads(pickle.dumps(OnnxModel(folder / "encoder.onnx")))
    assert model(torch.ones(3, 32)).shape == (3, 64)
    with pytest.raises(ContractError):
        model(torch.ones(65, 32))


def test_a_damaged_onnx_file_is_refused(ran, folder):
    (folder / "cut.onnx").write_bytes((folder / "encoder.onnx").read_bytes()[:300])
    with pytest.raises(PackageError, match=r"cut\.onnx"):
        OnnxModel(folder / "cut.onnx")


class Rich(nn.Linear):
    def forward(self, x, unused, scale=1):
        y = super().forward(x) * scale
        return {"y": y, "none": None, "pair": (y.argmax(-1), None)}


def test_onnx_keeps_the_structure_and_shows_other_weights():
    declared = declare(lambda: Rich(16, 16), lambda: [{"x": torch.randn(8, 16), "unused": torch.ones(1), "scale": 2}])
    assert not judged(declared, onnx()).findings

    def stale(model, example):
        model.bias.data += 1e-3
        return onnx()(model, example)

    assert kinds(judged(declared, stale)) == {("error", "values")}


def test_a_provider_that_runs_no_node_fails():
    runtime = pytest.importorskip("onnxruntime")
    if "AzureExecutionProvider" not in runtime.get_available_providers():
        pytest.skip("this build has no provider that takes no node")
    found = judged(Net, onnx(providers=["AzureExecutionProvider"]))
    assert kinds(found) == {("compiled_code_ran", "not compiled")}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: cast(inductor(), torch.bfloat16), "first"),
        (lambda: cast(torch.float16, cast(torch.float16, inductor())), "already"),
        (lambda: cast(torch.float16, QUICK)(torch.sin, Example()), "no floating-point weight"),
        (lambda: onnx(providers="CPUExecutionProvider"), "a list"),
        (lambda: onnx()(nn.Linear(2, 2).bfloat16(), Example((torch.ones(2).bfloat16(),))), "bfloat16"),
        (lambda: onnx(providers=["Nowhere"])(nn.Linear(2, 2), Example((torch.ones(2),))), "no Nowhere"),
    ],
)
def test_misuse_names_its_cause(make, cause):
    with pytest.raises(DeclarationError, match=cause):
        make()


def test_only_the_target_of_a_pipeline_is_cast():
    declared = declare(target="0", run=lambda self, model, x: model(x))
    found = trial(declared, cast(torch.float16, QUICK))
    model = found.started.candidate.side.model
    assert (model[0].weight.dtype, model[2].weight.dtype) == (torch.float16, torch.float32)
    assert (found.judgement.findings, caveats(found.judgement)) == ([], set())


def test_an_external_variant_is_judged_and_may_not_be_the_eager_model():
    def in_numpy(offset):
        def build(model, example):
            weight, bias = (each.detach().numpy() for each in model.parameters())
            return lambda x: torch.from_numpy(x.numpy() @ weight.T + bias + offset)

        return build

    declared = declare(lambda: nn.Linear(16, 16))
    assert not judged(declared, Variant(in_numpy(0), external=True)).findings
    assert kinds(judged(declared, Variant(in_numpy(1e-3), external=True))) == {("error", "values")}
    for variant in (in_numpy(0), Variant(lambda model, example: model, external=True)):
        assert kinds(judged(declared, variant)) == {("compiled_code_ran", "not compiled")}


def rejections(build, *calls):
    declared = declare(
        lambda: nn.Embedding(10, 4), lambda: [torch.tensor([1, 9])], rejected=lambda self, device: list(calls)
    )
    judgement = Judgement()
    judgement.run(rejected, trial(declared, build, CPU))
    return [(each.kind, each.status, each.point) for each in judgement.findings]


def test_a_dropped_check_fails():
    bad = torch.tensor([1.0, 2.0]), torch.tensor([1, 10])
    assert rejections(traced, *bad) == []
    assert rejections(planted(lambda f, ids: f(ids % 10)), *bad) == [("accepted", "failed", "rejected call 2")]
    assert rejections(traced, torch.tensor([2])) == [("declaration", "incomplete", "rejected call 1")]


def test_check_takes_ranges_a_cast_and_onnx(tmp_path):
    (tmp_path / "models.py").write_text(
        "import torch\nclass Text(torch.nn.Embedding):\n"
        "    def forward(self, ids, mask):\n        return super().forward(ids).tanh() * mask[..., None]\n"
    )
    inputs = ["--input", "ids=2x3..9:int64:50", "--input", "mask=2x3..9:int64"]
    command = ["check", "models:Text", "--arg=50", "--arg=16", *inputs, "--recipe=onnx", "--cast=float16"]
    assert forked(main, [*command, "--qualify-device=cpu", *UNTIMED], cwd=tmp_path)[0] == 0
    (result,) = read_report(tmp_path / "reports/latest").results
    assert (result.variant, result.precision, result.evidence.ran) == ("onnx-float16", "float16", ["onnx"])
    assert {(span.least, span.greatest) for span in result.ranges.values()} == {(3, 9)}
    assert result.sweep.tried
