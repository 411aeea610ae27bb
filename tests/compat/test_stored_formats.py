"""Files that release 0.1.0 wrote still open. tests/stored/make.py made them."""

import contextlib
import inspect
import json
import pickle
import platform
import runpy
import tarfile
from pathlib import Path

import pytest
import torch
from stored_models import Autoencoder, Net, Trained, doubled, rows

from torchqual import ContractError, Dispatcher, Package, Qualification, capture, package, set_up_vae
from torchqual.recipes.fp8 import Fp8Report

ARCHIVE = Path(__file__).parents[1] / "stored" / "0.1.0.tar.xz"
needs_the_same_torch = pytest.mark.skipif(
    not torch.__version__.startswith("2.13.") or (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="the stored packages were compiled for torch 2.13 on x86 Linux",
)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def unpickled(folder, name):
    """A pickle counts the bytes of each path, so this folder's is padded with slashes to the old one's length."""
    old = json.loads((folder / "made.json").read_text())["folder"].encode()
    return pickle.loads((folder / f"{name}.pickle").read_bytes().replace(old, bytes(folder).ljust(len(old), b"/")))


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("static.pt2", rows(3)),
        ("static.pt2", rows(2).double()),
        ("dynamic.pt2", rows(10)),
        ("dynamic.pt2", torch.ones(2, 5)),
    ],
)
def test_a_package_keeps_its_contract(stored, name, refused):
    with pytest.raises(ContractError):
        Package(stored / name)(refused)


def test_a_bucket_folder_routes_by_its_contracts(stored):
    dispatcher = Dispatcher(stored / "buckets")
    assert [dispatcher.bucket_of(rows(2)), dispatcher.bucket_of(x=rows(5))] == ["two", "five"]
    with pytest.raises(ContractError):
        dispatcher(rows(3))


@needs_the_same_torch
@pytest.mark.parametrize(
    ("name", "eager", "sizes"),
    [("static.pt2", Net(), [2]), ("dynamic.pt2", doubled, [2, 9]), ("buckets", Net(), [2, 5])],
)
def test_the_package_recipe_runs_each_stored_file(stored, name, eager, sizes):
    served = package(stored / name)(eager, capture(eager, lambda model: model(rows(2))))
    for size in sizes:
        torch.testing.assert_close(served(rows(size)), eager(rows(size)))


def test_pickled_handles_open(stored):
    one, several = unpickled(stored, "package"), unpickled(stored, "dispatcher")
    assert (type(one), one.path) == (Package, stored / "static.pt2")
    assert (type(several), several.path) == (Dispatcher, stored / "buckets")


@pytest.mark.parametrize(
    ("name", "target", "handle"),
    [
        ("module", "forward", Package),
        ("method", "decode", Package),
        ("bucketed", "forward", Dispatcher),
        ("quantized", "forward", Dispatcher),
    ],
)
def test_a_pickled_stand_in_keeps_its_class_and_attributes(stored, name, target, handle):
    model = unpickled(stored, name)
    assert (type(model), model.label, type(getattr(model, target))) == (Net, "kept", handle)
    assert type(pickle.loads(pickle.dumps(model))) is Net


def test_a_pickled_fp8_report_opens(stored):
    assert unpickled(stored, "quantized").fp8_report == Fp8Report(("linear",), {"head": "skipped"})


def test_a_pickled_function_opens(stored):
    assert unpickled(stored, "function").forward.path == stored / "dynamic.pt2"


@needs_the_same_torch
@pytest.mark.parametrize("name", ["package", "dispatcher", "module", "method", "bucketed", "quantized", "function"])
def test_each_pickle_computes_what_eager_does(stored, name):
    eager = doubled if name == "function" else Net()
    torch.testing.assert_close(unpickled(stored, name)(rows(2)), eager(rows(2)))


def test_a_pickled_vae_is_still_set_up(stored):
    vae, eager, video = unpickled(stored, "autoencoder"), Autoencoder(), torch.rand(1, 2, 3, 4, 5)
    assert set_up_vae(vae).methods == ("encode", "decode")
    for encode in (vae.encode, vae.encode_dynamic):
        torch.testing.assert_close(vae.decode(encode(video)), eager.decode(eager.encode(video)))


def test_a_pickled_model_with_regions_is_eager(stored):
    model = unpickled(stored, "regions")
    assert inspect.ismethod(next(model.blocks[0].children()).forward)
    torch.testing.assert_close(model(rows(2)), Trained()(rows(2)))


@pytest.mark.parametrize(
    ("file", "variants", "target"),
    [("test_shapes.py", ["inductor", "aoti"], "forward"), ("test_saved.py", ["static.pt2"], "decode")],
)
def test_a_written_test_file_still_declares_its_model(stored, file, variants, target):
    with contextlib.chdir(stored):
        declared = runpy.run_path(file)["Net"]()
        model, calls = declared.model(torch.device("cpu")), declared.inputs(torch.device("cpu"))
    assert isinstance(declared, Qualification)
    assert (type(model), list(declared.variants), declared.target) == (Net, variants, target)
    assert calls
    for call in calls:
        assert model(*(call if isinstance(call, tuple) else (call,))).shape == (2, 4)
