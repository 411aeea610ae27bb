"""The `buckets` recipe: one AOTInductor package for each declared shape, all on one copy of the weights."""

import dataclasses
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from torchqual._compat.aoti import compile_without_constants, forget_traced_graphs
from torchqual._util.errors import DeclarationError, PackageError
from torchqual._util.hashing import hash_text
from torchqual.declare.target import as_model, locate
from torchqual.declare.variant import Example, Variant
from torchqual.recipes.packages import archive
from torchqual.recipes.packages.aoti import bucketed, export_program, options_for, package_key
from torchqual.recipes.packages.bucket_shapes import Buckets, bucket_calls, check_buckets
from torchqual.recipes.packages.contract import Contract
from torchqual.recipes.packages.dispatcher import Dispatcher, write_index
from torchqual.recipes.packages.package_build import building_packages, package_folder
from torchqual.recipes.packages.shared_weights import WEIGHTS, WeightTable
from torchqual.recipes.packages.shipping import StrPath, delivered


def buckets(
    shapes: Buckets,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
    *,
    path: StrPath | None = None,
) -> Variant:
    """Like `aoti`, once for each bucket. The stand-in picks a package by shape, and holds no eager weights.

    `path` names a folder to copy the packages and their weights to.
    """
    declared = {} if callable(shapes) else check_buckets(shapes)

    def build(model: Any, example: Example) -> Any:
        built = delivered(example, lambda: build_buckets(model, example, shapes, dynamic_shapes, options), path)
        return bucketed(model, example.target, Dispatcher(built))

    settings = {"recipe": "buckets", "dynamic_shapes": dynamic_shapes, **(options or {})}
    dynamic = dynamic_shapes is not None or any(each.dynamic_shapes is not None for each in declared.values())
    return Variant(build, settings=settings, dynamic=dynamic)


def build_buckets(
    model: Any,
    example: Example,
    shapes: Buckets,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
) -> Path:
    """The folder of packages for these graphs, weights and options. It is compiled only if the cache lacks it."""
    options = dict(options or {})
    target = getattr(*locate(as_model(model, example.target), example.target))
    # Everything is exported first: a mistake in the last bucket should not wait for the first to compile.
    exported = {}
    for name, (call, dynamic) in bucket_calls(target, example, shapes, dynamic_shapes).items():
        try:
            exported[name] = export_program(model, call, dynamic)
        except Exception as error:
            error.add_note(f"while exporting the bucket {name!r}")
            raise
    _refuse_twins({name: description.contract for name, (_, description) in exported.items()})
    for program, _ in exported.values():
        options = options_for(program) | dict(options)
    keys = [(name, package_key(*each, options, example.device)) for name, each in exported.items()]
    folder = package_folder() / hash_text(repr(keys))[:32]
    with FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, building_packages(options):
                finished, table = Path(scratch, "finished"), WeightTable()
                finished.mkdir()
                for name, (program, description) in exported.items():
                    raw = Path(scratch, "model.pt2")
                    constants = table.add(compile_without_constants(program, raw, options), example.device)
                    archive.finish(raw, finished / f"{name}.pt2", dataclasses.replace(description, constants=constants))
                table.save(finished / WEIGHTS)
                write_index(finished, list(exported))
                shutil.rmtree(folder, ignore_errors=True)
                finished.replace(folder)
    forget_traced_graphs()
    return folder


def _refuse_twins(contracts: dict[str, Contract]) -> None:
    for name, contract in contracts.items():
        first = next(other for other in contracts if contracts[other] == contract)
        if first != name:
            raise DeclarationError(f"the buckets {first!r} and {name!r} accept the same calls, so one would never run")


def _is_whole(folder: Path) -> bool:
    try:
        Dispatcher(folder)
        archive.check_whole(folder / WEIGHTS, "weights file")
    except PackageError:
        return False
    return True
