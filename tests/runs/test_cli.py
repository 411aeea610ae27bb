import os
import runpy

import numpy as np
import pytest
import torch
from projects import UNTIMED, forked
from safetensors.torch import save_file

from torchqual import Example, aoti
from torchqual._util.errors import DeclarationError
from torchqual._util.hashing import hash_file
from torchqual.cli import main
from torchqual.loading import load_inputs
from torchqual.report.serialise import read_report

CPU = torch.device("cpu")
X = torch.arange(8.0).view(2, 4)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(
        "import torch\ndef build(width, seed=0):\n    torch.manual_seed(seed)\n    return torch.nn.Linear(4, width)\n"
    )


def check(*args):
    return forked(main, ["check", *args, "--qualify-device=cpu", *UNTIMED], cwd=os.getcwd())[0]


def test_check_needs_no_test_file_and_leaves_only_the_report(tmp_path):
    assert check("models:build", "--arg", "3", "--input", "2x4", "--dtype", "bfloat16") == 0
    (result,) = read_report(tmp_path / "reports/latest").results
    assert (result.outputs[0].shape, result.outputs[0].dtype) == ((2, 3), "bfloat16")
    assert result.rerun.startswith("torchqual check models:build")
    assert set(os.listdir()) - {"__pycache__"} == {"models.py", "reports"}


def test_check_tells_the_shipped_package_from_a_stale_one(tmp_path):
    aoti(path="it's.pt2")(runpy.run_path("models.py")["build"](3).eval(), Example((X,)))
    torch.save([X, X + 1], "calls.pt")
    command = ["models.py:build", "--arg", "width=3", "--inputs", "calls.pt", "--package", "it's.pt2"]
    assert check(*command, "--write", "test_it.py") == 0
    (right,) = read_report(tmp_path / "reports/latest").results
    assert (right.calls, right.provenance.packages[0].sha256) == (2, hash_file(tmp_path / "it's.pt2"))
    assert right.rerun.startswith("pytest test_it.py::Build")
    assert check(*command, "--arg", "seed=1") == 1
    assert read_report(tmp_path / "reports/latest").verdict == "failed"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["models", "--input", "2x4"], "is not MODULE:FACTORY"),
        (["models:build"], "give the inputs"),
        (["models:build", "--input", "2x"], "give [NAME=]SHAPE"),
        (["models:build", "--input", "9..3x4"], "LEAST..GREATEST"),
        (["models:build", "--input", "99999x99999x99999"], "more than"),
        (["models:build", "--input", "a=2", "--input", "2"], "a name of its own"),
        (["models:build", "--inputs", "none.pt"], "none.pt does not exist"),
        (["models:build", "--input", "2", "--write", "models.py"], "does not exist yet"),
    ],
)
def test_a_wrong_command_names_its_cause(args, message, capsys):
    assert main(["check", *args]) == 4
    assert message in capsys.readouterr().err


def test_each_saved_format_gives_the_same_values():
    np.save("x.npy", X.numpy().astype(">f4"))
    np.savez("positional.npz", X.numpy())
    np.savez("named.npz", x=X.numpy())
    save_file({"x": X}, "x.safetensors")
    torch.save(X, "x.PT")
    expected = {"x.npy": X, "x.PT": X, "positional.npz": (X,), "named.npz": {"x": X}, "x.safetensors": {"x": X}}
    for file, call in expected.items():
        torch.testing.assert_close(load_inputs(file, CPU), [call])


class Marking:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_code_is_never_run():
    torch.save([X, Marking()], "bad.pt")
    np.save("bad.npy", np.array([Marking()]), allow_pickle=True)
    for file in ("bad.pt", "bad.npy"):
        with pytest.raises(DeclarationError, match="pickled code is not run"):
            load_inputs(file, CPU)
    assert not os.path.exists("ran")


@pytest.mark.parametrize("suffix", [".pt", ".npy", ".npz", ".safetensors"])
def test_a_damaged_file_is_named(tmp_path, suffix):
    (tmp_path / f"cut{suffix}").write_bytes(b"PK\x03\x04")
    with pytest.raises(DeclarationError, match=f"cut{suffix} cannot be read"):
        load_inputs(f"cut{suffix}", CPU)
