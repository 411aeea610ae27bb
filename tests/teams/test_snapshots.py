"""An upgrade that moves eager and compiled code alike."""

import json

import numpy as np
import pytest
import torch
from choosing import experts, scored
from projects import UNTIMED, qualify, write
from torch import nn
from torch.nn import functional as F
from trials import declare, kinds, traced, trial

from torchqual.judge import Judgement
from torchqual.trial.snapshots.check import Snapshotting, snapshot
from torchqual.trial.snapshots.taking import take_snapshot


def against(path, declared):
    judgement, found = Judgement(), trial(declared, traced)
    assert not found.judgement.findings
    judgement.run(snapshot, Snapshotting(found, path, update=False))
    return judgement


def taken(folder, declared):
    take_snapshot(trial(declared, traced), folder / "snapshot.npz")
    return folder / "snapshot.npz"


def upgraded(monkeypatch, fault=lambda y: y):
    """Another library adds its terms in another order."""

    def linear(x, weight, bias=None):
        y = x.flip(-1) @ weight.flip(-1).T
        return fault(y if bias is None else y + bias)

    monkeypatch.setattr(F, "linear", linear)


MODELS = {
    "fp32": lambda: declare(inputs=lambda: [torch.randn(2000, 16), torch.randn(3, 16)]),
    "a loss and its gradients": lambda: declare(gradients=True, run=lambda self, model, x: model(x).square().mean()),
    "bf16": lambda: scored(lambda y: y),
    "labels": lambda: scored(lambda y: y.argmax(-1)),
    "routed": experts,
    "a pipeline's labels": lambda: scored(lambda y: y, run=lambda self, model, x: model(x).argmax(-1).tolist()),
}


@pytest.mark.parametrize("name", MODELS)
def test_other_rounding_passes_and_a_moved_operator_fails(name, tmp_path, monkeypatch):
    path = taken(tmp_path, MODELS[name]())
    assert path.stat().st_size < 2**19
    upgraded(monkeypatch)
    assert against(path, MODELS[name]()).findings == []
    gain = 1.001 if name in ("fp32", "a loss and its gradients") else 1.3
    upgraded(monkeypatch, lambda y: torch.cat([y[..., :1] * gain + (gain - 1), y[..., 1:]], -1))
    assert against(path, MODELS[name]()).failures


def test_a_fault_between_the_sampled_elements_fails(tmp_path):
    def declared(fault):
        return declare(lambda: lambda x: x.sin() + fault * (torch.arange(2**16) == 1), lambda: [torch.randn(2**16)])

    assert kinds(against(taken(tmp_path, declared(0)), declared(1))) == {("snapshot", "values")}


@pytest.mark.parametrize(
    ("changed", "named"),
    [
        (declare(lambda: nn.Linear(16, 4), lambda: [torch.rand(8, 16)] * 3), "the inputs"),
        (declare(lambda: nn.Linear(16, 4).apply(lambda layer: nn.init.ones_(layer.bias))), "the weights bias"),
    ],
)
def test_changed_inputs_and_weights_are_named(changed, named, tmp_path):
    (finding,) = against(taken(tmp_path, declare(lambda: nn.Linear(16, 4))), changed).findings
    assert (finding.kind, finding.status) == ("snapshot", "incomplete")
    assert finding.text.startswith(f"{named} changed")


class Marking:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def later_format(path):
    arrays = dict(np.load(path))
    text = json.dumps(json.loads(arrays["description"].tobytes()) | {"format": 2})
    np.savez(path, **arrays | {"description": np.frombuffer(text.encode(), np.uint8)})


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
        lambda path: np.savez(path, description=np.array([Marking(path.with_name("ran"))])),
        lambda path: np.savez(path, description=np.load(path)["description"]),
        later_format,
    ],
    ids=["missing", "cut", "a pointer", "pickled", "without arrays", "later"],
)
def test_a_snapshot_that_cannot_be_read_is_no_pass(spoil, tmp_path):
    declared = declare(lambda: nn.Linear(16, 4))
    spoil(path := taken(tmp_path, declared))
    assert [(each.kind, each.status) for each in against(path, declared).findings] == [("snapshot", "incomplete")]
    assert not (tmp_path / "ran").exists()


def test_only_a_variant_that_qualifies_leaves_a_snapshot(tmp_path):
    write(
        tmp_path,
        """
        if os.environ.get("UPGRADED"):
            nn.GELU.forward = lambda self, x: nn.functional.gelu(x, approximate="tanh")

        class Kept(Net):
            variants = {"right": traced, "wrong": off_by(1)}
        """,
    )
    options = *UNTIMED, "--qualify-snapshot", "snapshots"
    qualify(tmp_path, *options, "--qualify-snapshot-update")
    assert len(list((tmp_path / "snapshots").iterdir())) == 1
    again = qualify(tmp_path, *options, "-k", "right").result("right")
    assert (again.verdict, again.snapshot.tensors, again.snapshot.torch) == ("qualified", 2, torch.__version__)
    assert qualify(tmp_path, *options, "-k", "right", env={"UPGRADED": "1"}).kinds("right") == {"snapshot": {"values"}}
    assert qualify(tmp_path, "--qualify-snapshot-update").status == pytest.ExitCode.USAGE_ERROR
