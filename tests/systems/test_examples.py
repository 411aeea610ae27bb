"""The manual's examples, with their real weights. `python -m benchmarks.examples` also generates their kernels."""

import importlib

import pytest
from trials import caveats, judged

from benchmarks.examples import examples


# timm needs torchvision, which only the environment of the newest torch has.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.internals if name == "Detector" else ()) for name in examples()]
)
def test_an_example_qualifies_against_golden(name, tmp_path, monkeypatch):
    if name == "Detector":
        pytest.importorskip("timm")
    (tmp_path / f"example_{name}.py").write_text(examples()[name].replace("inductor(", 'inductor(backend="eager", '))
    monkeypatch.syspath_prepend(tmp_path)
    declared = getattr(importlib.import_module(f"example_{name}"), name)
    found = judged(declared, *declared.variants.values())
    assert (found.findings, caveats(found)) == ([], set())
    assert any(each.output.noise for each in found.measured)
