"""Large recordings lie on disk, and old outputs are let go of, with the same verdicts."""

import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from trials import CPU, declare, judged, kinds, planted, traced

from torchqual._util import spill
from torchqual.declare.subject import Subject
from torchqual.execute.references import record_missing
from torchqual.record import observe
from torchqual.record.effects import memory
from torchqual.record.reference import Reference, record_reference
from torchqual.trial import setup
from torchqual.trial.eager import LocalEager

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


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_a_reference_is_written_to_disk_once(tmp_path):
    path, sizes = tmp_path / "reference.pt", []

    def record(step, full):
        record_reference(Subject(LARGE, CPU))  # thrown away, as when memory ran out beside a build
        reference = record_reference(Subject(LARGE, CPU))
        sizes.extend(call.outputs["output"].nbytes for call in reference.eager.calls + reference.golden.calls)
        return reference

    for _ in range(2):  # the second takes the place of the first
        path.unlink(missing_ok=True)
        sizes.clear()
        record_missing(path, path, None, record)
        assert path.stat().st_size < min(sizes)
        assert bytes_in(tmp_path) == sum(sizes) + path.stat().st_size
    loaded, side = Reference.load(path), Subject(LARGE, CPU).side()
    for call, golden, (args, _) in zip(loaded.eager.calls, loaded.golden.calls, side.calls(), strict=True):
        spill.page_out(call.outputs["output"])
        assert torch.equal(call.outputs["output"], side.model(*args))
        torch.testing.assert_close(golden.outputs["output"].float(), call.outputs["output"])


def test_tensors_that_stay_in_their_files_keep_dtype_layout_and_identity(tmp_path):
    values = torch.arange(2**21).view(4, 8, 256, 256)
    video, turned = values.bfloat16().contiguous(memory_format=torch.channels_last), values.clone()[1:].mT
    tensors = [video, turned, values % 3 == 0, values.cfloat(), values.to(torch.float8_e5m2), values[0, 0, 0].clone()]
    expected = [(each.dtype, each.stride(), each.contiguous().view(torch.uint8).clone()) for each in tensors]
    with spill.destined_for(path := tmp_path / "value.pt"):
        spill.Spill().add(tensors)
        spill.save([*tensors, video], path)
    *loaded, again = spill.load(path)
    assert again is loaded[0]
    for each, (dtype, strides, data) in zip(loaded, expected, strict=True):
        assert (each.dtype, each.stride()) == (dtype, strides)
        assert torch.equal(each.contiguous().view(torch.uint8), data)


@pytest.mark.parametrize("raises", [False, True])
def test_a_recording_that_is_given_up_leaves_no_tensors(tmp_path, raises):
    def record(step, full):
        record_reference(Subject(LARGE, CPU))
        assert bytes_in(tmp_path)
        if raises:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) if raises else nullcontext():
        record_missing(tmp_path / "reference.pt", tmp_path / "reference.pt", None, record)
    assert not bytes_in(tmp_path)


def test_only_the_runs_whose_gradients_are_compared_write_them_down(monkeypatch):
    written, move = [], spill._move_to_a_file
    monkeypatch.setattr(spill, "_move_to_a_file", lambda tensors: written.extend(tensors) or move(tensors))
    declared = declare(lambda: nn.Linear(512, 512), lambda: [torch.randn(2, 512)], gradients=True)
    # The watched run's gradients equal the first run's only where the model is repeatable.
    monkeypatch.setattr(observe, "_share_what_is_equal", lambda *_: None)
    reference = record_reference(Subject(declared, CPU))
    second_run = 1
    assert len(written) == len(reference.eager.every) + second_run + len(reference.golden.every)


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


@pytest.mark.parametrize(
    ("wrong", "members", "many", "sampled"),
    [
        ({4}, {}, 2**24, [[4]]),
        ({2, 5}, {}, 2**24, [[2, 5]]),
        ({2, 5}, {}, 0, [[2]]),
        ({3}, {"reset": lambda self, model: None}, 2**24, [[1, 2, 3]]),
    ],
    ids=["one", "two", "two large", "with reset"],
)
def test_the_noise_is_sampled_again_only_for_the_calls_in_doubt(monkeypatch, wrong, members, many, sampled):
    asked = sampling(monkeypatch, many)
    found = judged(numbered(**members), planted(lambda f, x: f(x) * (1 + 1e-5 * (int(x[0, 0]) in wrong))))
    assert {each.call for each in found.failures} == wrong
    assert asked == sampled


def test_a_large_call_that_its_samples_excuse_does_not_excuse_the_others(monkeypatch):
    class Unlucky(nn.Linear):
        """Exact on the declared inputs, whose first element is whole, and a little noisy on any other."""

        def forward(self, x):
            noisy = x.dtype == torch.float32
            return super().forward(x) * (1 + noisy * 1e-5 * (x[0, 0] % 1 != 0))

    asked = sampling(monkeypatch, 0)
    fault = planted(lambda f, x: f(x) * (1 + {2: 1e-5, 5: 1e-3}.get(int(x[0, 0]), 0)))
    assert {each.call for each in judged(numbered(Unlucky), fault).failures} == {5}
    assert asked == [[2], [2, 5]]


def numbered(layer=nn.Linear, **members):
    inputs = [torch.randn(32, 4).index_fill(1, torch.tensor(0), number) for number in range(1, CALLS + 1)]
    return declare(lambda: layer(4, 32), lambda: [each.clone() for each in inputs], **members)


def sampling(monkeypatch, many):
    asked, noise = [], LocalEager.noise

    def noting(self, calls, *rest):
        asked.append([int(args[0][0, 0]) for args, _ in calls])
        return noise(self, calls, *rest)

    monkeypatch.setattr(LocalEager, "noise", noting)
    monkeypatch.setattr(setup, "MANY_ELEMENTS", many)
    return asked
