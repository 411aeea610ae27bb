"""The manual's examples, with their real weights. `python -m benchmarks.examples` also generates their kernels."""

import pytest
from trials import caveats, judged

from benchmarks.examples import examples


# timm needs torchvision, which only the environment of the newest torch has.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.internals if name == "Detector" else ()) for name in examples()]
)
def test_an_example_qualifies_against_golden(name):
    if name == "Detector":
        pytest.importorskip("timm")
    names = {"__name__": name}
    exec(examples()[name].replace("inductor(", 'inductor(backend="eager", '), names)
    (variant,) = names[name].variants.values()
    found = judged(names[name], variant)
    assert (found.findings, caveats(found)) == ([], set())
    assert any(each.output.noise for each in found.measured)
