"""Large recordings lie on disk, and old outputs are let go of, with the same verdicts."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn
from trials import CPU, declare, judged, kinds, planted, traced

from torchqual._util import spill
from torchqual.declare.subject import Subject
from torchqual.record.effects import memory
from torchqual.record.reference import Reference, record_reference

CALLS = 6
LARGE = declare(lambda: nn.Linear(4, 512), lambda: [torch.randn(512, 4) for _ in range(CALLS)])


@pytest.fixture(autouse=True)
def _no_room(monkeypatch):
    monkeypatch.setattr(spill, "ROOM_BYTES", 0)
    monkeypatch.setattr(memory, "MOST_BYTES", 0)


def mapped_file(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return line.split()[4] != "0"


def test_a_reference_keeps_its_values_on_disk_and_through_a_save(tmp_path):
    reference, side = record_reference(Subject(LARGE, CPU)), Subject(LARGE, CPU).side()
    reference.save(tmp_path / "reference.pt")
    for each in (reference, Reference.load(tmp_path / "reference.pt")):
        for call, (args, _) in zip(each.eager.calls, side.calls(), strict=True):
            spill.page_out(call.outputs["output"])
            assert mapped_file(call.outputs["output"])
            assert torch.equal(call.outputs["output"], side.model(*args))


def test_a_tensor_in_memory_is_never_paged_out():
    tensor = torch.ones(2**20)
    spill.page_out(tensor)
    assert tensor.all()


def test_a_full_disk_costs_only_the_memory(monkeypatch):
    monkeypatch.setattr(spill.tempfile, "NamedTemporaryFile", lambda **_: open("/dev/full", "wb"))  # noqa: SIM115
    assert not judged(LARGE, traced).findings


def test_one_wrong_element_of_a_late_call_fails_and_old_outputs_are_freed():
    results = []

    def fault(compiled, x):
        results.append(weakref.ref((result := compiled(x)).untyped_storage()))
        assert sum(each() is not None for each in results) <= memory.LEAST_CALLS + 1
        result[300, 300] += len(results) == CALLS
        return result

    assert [(each.kind, each.call) for each in judged(LARGE, planted(fault)).findings] == [("values", CALLS)]


@pytest.mark.parametrize("ring", [torch.empty(5, 512, 512), np.empty((5, 512, 512), np.float32)], ids=type)
def test_a_long_ring_of_output_buffers_is_still_found(ring):
    made = []

    def fault(compiled, x):
        made.append(1)
        return torch.as_tensor(ring[len(made) % len(ring)]).copy_(compiled(x))

    assert {kind for _, kind in kinds(judged(LARGE, planted(fault)))} == {"aliasing"}
