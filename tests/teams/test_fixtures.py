"""Fixtures, parameters and data loaders reach the code that is judged."""

import pytest
import torch
from manual import example
from projects import UNTIMED, qualify, write
from torch.utils.data import DataLoader
from transformers import BatchEncoding

from torchqual._util.tree import as_calls

SUITE = """
from torchqual import Sweep

GAIN = [1.0]

@pytest.fixture(autouse=True)
def production(monkeypatch, request):
    monkeypatch.setitem(globals(), "GAIN", [request.config.getoption("gain")])
    request.instance.offset = 3.0
    yield
    with open("teardowns.log", "a") as log:
        print(os.getpid(), file=log)

@pytest.fixture(scope="module")
def rows():
    return torch.randn(8, 16)

@pytest.fixture
def absent():
    pytest.skip("no data here")

class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * GAIN[0]

def without_the_setting(model, example):
    return torch.compile(lambda x: nn.Linear.forward(model, x), backend="eager")

class Patched(Net):
    variants = {"right": traced, "wrong": without_the_setting}
    sweep = Sweep(sizes={"rows": (2, 3)}, axes={0: {0: "rows"}}, examples=1)

    def model(self, device):
        return Scaled(16, 16)

    def inputs(self, device, rows):
        return [rows]

    def run(self, model, x, *, rows):
        return model(x) + self.offset + rows[0]

    def test_own(self, eager, compiled, rows, variant):
        assert torch.equal(eager(rows), compiled(rows)) == (variant == "right")

class Skipping(Net):
    variants = {"skipping": traced}

    def inputs(self, device, absent): ...

class Misspelt(Net):
    variants = {"misspelt": traced}

    def inputs(self, device, rws): ...
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder, SUITE)
    (folder / "conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--gain', type=float)")
    return folder


@pytest.fixture(scope="module")
def ran(project):
    return qualify(project, *UNTIMED, "--gain=2", "--junitxml=junit.xml", "-k", "not nothing", children=True)


def test_an_autouse_fixture_applies_to_the_code_that_is_judged(ran):
    assert (ran.verdicts["right"], ran.kinds("wrong")) == ("qualified", {"error": {"values"}})
    assert ran.result("right").sweep.tried
    assert {ran.check(variant, "own").status for variant in ("right", "wrong")} == {"held"}


def test_each_process_tears_its_fixtures_down(ran, project):
    """pytest's own, a reference, two builds and a sweep's eager side."""
    assert len(set((project / "teardowns.log").read_text().split())) >= 5


def test_a_fixture_that_skips_or_is_missing_proves_nothing(ran):
    assert (ran.verdicts["skipping"], ran.verdicts["misspelt"]) == ("skipped", "incomplete")
    assert "'rws'" in ran.result("misspelt").reason


def test_the_manuals_example_gives_one_result_for_each_value(tmp_path):
    own = "\n    @pytest.mark.parametrize('n', [1, 2])\n    def test_own(self, eager, width, n):\n"
    own += "        assert eager[0].out_features == 16\n"
    (tmp_path / "test_manual.py").write_text(example("pytest.md", "Classifier") + own)
    results = qualify(tmp_path, *UNTIMED, children=True).report.results
    assert [(each.model, each.verdict, each.calls) for each in results] == [
        ("Classifier[16]", "qualified", 2),
        ("Classifier[64]", "failed", 2),
    ]
    assert [each.name for each in results[1].checks if each.status == "failed"] == ["own[1]", "own[2]"]
    assert results[0].provenance.weights != results[1].provenance.weights


def test_batches_of_each_form_become_calls():
    x = torch.ones(2)
    batches = [[x, x], {"x": x}, BatchEncoding({"ids": x}), x, "text"]
    forms = [(len(args), list(kwargs)) for args, kwargs in as_calls(iter(batches))]
    assert forms == [(2, []), (0, ["x"]), (0, ["ids"]), (1, []), (1, [])]
    ((args, _),) = as_calls(DataLoader([(x, 1)] * 3, batch_size=3), torch.device("meta"))
    assert [(each.shape, each.is_meta) for each in args] == [((3, 2), True), ((3,), True)]
