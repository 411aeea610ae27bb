"""The manual's examples, made cheaper. `python -m benchmarks.examples` compiles them as they stand."""

import importlib

import pytest
from trials import caveats, judged

from benchmarks.examples import examples

CHEAPER = {
    "Generation": ('dtype="bfloat16"', 'dtype="bfloat16", num_hidden_layers=1'),
    "EmbeddingSearch": ("Model.from_pretrained(NAME", "Model.from_pretrained(NAME, num_hidden_layers=1"),
    "Detector": ("bfloat16", "float32"),  # some CPUs are very slow at 16 bits
    "Speech": ('dtype="bfloat16"', 'dtype="float32", model_kwargs={"encoder_layers": 1, "decoder_layers": 1}'),
    "Diffusion": ("steps=3", "steps=2"),
    "Int8": ("Model.from_pretrained(NAME", "Model.from_pretrained(NAME, num_hidden_layers=1"),
    "Lora": ("LM.from_pretrained(NAME", "LM.from_pretrained(NAME, n_layer=1"),
}


# timm needs torchvision, which only the environment of the newest torch has.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.internals if name == "Detector" else ()) for name in examples()]
)
def test_an_example_qualifies_against_golden(name, tmp_path, monkeypatch):
    if name == "Detector":
        pytest.importorskip("timm")
    source = examples()[name].replace("inductor(", 'inductor(backend="eager", ')
    assert CHEAPER[name][0] in source
    (tmp_path / f"example_{name}.py").write_text(source.replace(*CHEAPER[name]))
    monkeypatch.syspath_prepend(tmp_path)
    declared = getattr(importlib.import_module(f"example_{name}"), name)
    found = judged(declared, *declared.variants.values())
    assert (found.findings, caveats(found)) == ([], set())
    assert any(each.output.noise for each in found.measured)
