"""A package's key changes with whatever can change its code, and with nothing else."""

import functools
import importlib
import pkgutil
import sys
import warnings
from contextlib import suppress
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor import decomposition, lowering
from torch._inductor.codegen import common, cpp, cpp_gemm_template

from torchqual import Example
from torchqual._compat import patches
from torchqual._compat.caches import overrides
from torchqual._compat.inductor import inductor_settings
from torchqual.recipes.packages.aoti import export_program, package_key

pytestmark = pytest.mark.internals


def key(model=None, options=None, shapes=None):
    torch.manual_seed(0)
    example = Example((torch.ones(2, 4),))
    program, description = export_program((model or (lambda: nn.Linear(4, 4)))(), example, shapes)
    return package_key(program, description, options or {}, example.device)


def test_a_package_has_another_key_for_other_code_shapes_options_or_triton(tmp_path, monkeypatch):
    keys = [key(), key(options={"epilogue_fusion": False}), key(shapes=[{0: torch.export.Dim("rows")}])]
    keys += [key(lambda slope=slope: nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(slope))) for slope in (0.1, 0.2)]
    with inductor_settings({"pattern_matcher": False}):
        keys.append(key())
    assert key() == keys[0]
    (tmp_path / "triton-99.dist-info").mkdir()
    (tmp_path / "triton-99.dist-info/METADATA").write_text("Name: triton\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    keys.append(key())
    assert len(set(keys)) == len(keys)


def add_decomposition(monkeypatch):
    monkeypatch.setitem(decomposition.decompositions, torch.ops.aten.cosh.default, lambda x: x)


def add_lowering(monkeypatch):
    cosh = torch.ops.aten.cosh.default
    monkeypatch.setitem(lowering.lowerings, cosh, lowering.lowerings[cosh])
    lowering.register_lowering(cosh)(lambda x: x)


def own_pass(monkeypatch):
    from torch._inductor.fx_passes import post_grad
    from torch._inductor.pattern_matcher import PatternMatcherPass

    monkeypatch.setattr(post_grad, "pass_patterns", [*post_grad.pass_patterns, PatternMatcherPass()])
    return post_grad.pass_patterns[-1]


def add_pattern(monkeypatch):
    from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern

    pattern = CallFunction(torch.ops.aten.cosh.default, Arg())
    register_graph_pattern(pattern, pass_dict=own_pass(monkeypatch))(lambda match, x: None)


def add_replacement(monkeypatch):
    from torch._inductor.pattern_matcher import fwd_only, register_replacement

    register_replacement(lambda x: x.cosh(), lambda x: x.sinh(), [torch.ones(2)], fwd_only, own_pass(monkeypatch))


def edit_template(monkeypatch):
    monkeypatch.setattr(cpp_gemm_template, "GEMM_TEMPLATE", cpp_gemm_template.GEMM_TEMPLATE.replace("<", "<=", 1))


def patch_operator(monkeypatch):
    monkeypatch.setattr(torch, "exp", functools.wraps(torch.exp)(lambda x: x))


def patch_tensor_method(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__rsub__", torch.no_grad()(lambda x, other: x))


def mock_reference(monkeypatch):
    monkeypatch.setattr(torch._refs, "cosh", mock.Mock())


def replace_scheduling(monkeypatch):
    common.init_backend_registration()
    monkeypatch.setattr(
        common.device_codegens["cpu"], "scheduling", type("Mine", (cpp.CppScheduling,), {"__module__": "mine"})
    )


ADDITIONS = [add_decomposition, add_lowering, add_pattern, add_replacement]
PATCHES = [edit_template, patch_operator, patch_tensor_method, mock_reference, replace_scheduling]


@pytest.mark.parametrize("add", ADDITIONS + PATCHES)
def test_a_package_is_never_reused_under_a_patch_or_an_addition_to_inductor(add, monkeypatch):
    assert key() == key()
    add(monkeypatch)
    assert key() != key()


def test_a_kernel_registered_through_torch_library_is_seen():
    with torch.library._scoped_library("aten", "FRAGMENT") as library, warnings.catch_warnings(action="ignore"):
        torch.library.register_kernel("aten::cosh", "cpu", torch.sinh, lib=library)
        assert key() != key()
    assert key() == key()


def test_a_patch_that_no_compiler_runs_costs_no_rebuild(monkeypatch):
    before = key()
    monkeypatch.setattr(torch, "load", lambda *args: None)
    assert key() == before


def imported(monkeypatch, folder, source):
    folder.mkdir()
    (folder / f"{folder.name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    module = importlib.import_module(folder.name)
    monkeypatch.setitem(sys.modules, folder.name, sys.modules.pop(folder.name))  # so that it is forgotten again
    return module


def test_an_installed_librarys_patch_is_in_the_key(tmp_path, monkeypatch):
    folders = (*patches._installed_folders(), str(tmp_path))
    monkeypatch.setattr(patches, "_installed_folders", lambda: folders)
    before = key()
    monkeypatch.setattr(torch, "exp", imported(monkeypatch, tmp_path / "faster", "def exp(x): return x").exp)
    assert before != key() == key()


def test_a_module_that_reaches_into_inductor_is_in_the_key(tmp_path, monkeypatch):
    before = key()
    imported(monkeypatch, tmp_path / "settings_only", "from torch._inductor import config")
    assert key() == before
    imported(monkeypatch, tmp_path / "tables", "from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP")
    assert before != key() == key()


def test_torch_itself_holds_nothing_that_looks_like_a_patch():
    """Or no cache would ever be used."""
    for package in ("codegen", "fx_passes", "kernel", "runtime"):
        folders = importlib.import_module(f"torch._inductor.{package}").__path__
        for module in pkgutil.iter_modules(folders, f"torch._inductor.{package}."):
            with suppress(ImportError):
                importlib.import_module(module.name)
    assert (patches.patches(), overrides().unseen) == (set(), set())
