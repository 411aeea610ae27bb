"""Writes one file of each stored format into VERSION.tar.xz. Run it once for a release, with that release's code:

PYTHONPATH=RELEASE/qualification:tests/support python tests/stored/make.py
"""

import contextlib
import json
import os
import pickle
import shutil
import tarfile
import tempfile
from pathlib import Path

import torch
from stored_models import Autoencoder, Net, Trained, doubled, rows
from torch.export import Dim

import torchqual
from torchqual import Bucket, Dispatcher, Package, aoti, buckets, capture, package, regions, set_up_vae
from torchqual.cli import main
from torchqual.recipes.fp8 import Fp8Report

ANY_X86_CPU = {"cpp.march": "x86-64", "cpp.simdlen": 1}


def built(recipe, model, target="forward"):
    call = (lambda model: model(rows(2))) if target == "forward" else (lambda model: getattr(model, target)(rows(2)))
    return recipe(model, capture(model, call, target=target))


def write_packages_and_pickles():
    quantized, autoencoder, trained = Net(), Autoencoder(), Trained()
    quantized.fp8_report = Fp8Report(("linear",), {"head": "skipped"})
    set_up_vae(autoencoder, backend="eager")
    regions("blocks", backend="eager").install(trained)
    sizes = {"two": Bucket(), "five": Bucket({"x": {0: 5}})}
    objects = {
        "module": built(aoti(options=ANY_X86_CPU, path="static.pt2"), Net()),
        "method": built(package("static.pt2"), Net(), "decode"),
        "function": built(aoti({"x": {0: Dim("rows", max=9)}}, ANY_X86_CPU, path="dynamic.pt2"), doubled),
        "bucketed": built(buckets(sizes, options=ANY_X86_CPU, path="buckets"), Net()),
        "quantized": built(package("buckets"), quantized),
        "package": Package("static.pt2"),
        "dispatcher": Dispatcher("buckets"),
        "autoencoder": autoencoder,
        "regions": trained,
    }
    for name, value in objects.items():
        Path(f"{name}.pickle").write_bytes(pickle.dumps(value))


def write_test_files():
    torch.save([rows(2)], "inputs.pt")
    check = ["check", "stored_models:Net", "--collect-only"]
    main([*check, "--input=2x4", "--dtype=float32", "--recipe=inductor", "--recipe=aoti", "--write=test_shapes.py"])
    main([*check, "--inputs=inputs.pt", "--package=static.pt2", "--target=decode", "--write=test_saved.py"])


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(f"{torchqual.__version__}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch:
        # Pickles hold absolute paths. This one is long, so that a reader can write its own in the same place.
        folder = Path(scratch, "x" * 200).resolve()
        folder.mkdir()
        with contextlib.chdir(folder):
            write_packages_and_pickles()
            write_test_files()
            Path("made.json").write_text(json.dumps({"folder": os.fspath(folder), "torch": torch.__version__}))
            for leftover in ("__pycache__", ".pytest_cache", "reports"):
                shutil.rmtree(leftover, ignore_errors=True)
        with tarfile.open(archive, "w:xz", preset=9) as file:
            file.add(folder, ".")
