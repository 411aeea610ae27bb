"""The probe knows every private name in use, and a torch that lacks one gets a clear error or does without."""

import ast
import logging
import pkgutil
import re
from contextlib import AbstractContextManager
from pathlib import Path

import pytest
import torch
from other_torch import probed_afresh, without

import torchqual
from torchqual import UnsupportedTorchError
from torchqual._compat import aoti, autotune, caches, checkpoint, dynamo, inductor, probe, settings, tensors
from torchqual._compat.probe import NEEDS, Feature, Need

pytestmark = pytest.mark.internals
PACKAGE = Path(torchqual.__file__).parent
COMPAT = sorted((PACKAGE / "_compat").rglob("*.py"))


def test_the_installed_torch_lacks_nothing():
    assert probe.lacking() == {}
    assert NEEDS.keys() == set(Feature)


def is_private(path):
    return any(part.startswith("_") and not part.endswith("__") for part in path.split("."))


def torch_names(tree):
    """The dotted names that a file reaches through its imports of torch."""
    roots = {"torch": "torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom | ast.Import):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if path.startswith("torch."):
                    yield path
    for scope in [tree, *(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))]:
        imports = [node for node in scope.body if isinstance(node, ast.ImportFrom)]
        local = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in imports
            for alias in node.names
            if re.match(r"torch\b", node.module)
        }
        if scope is tree:
            roots |= local
        for node in ast.walk(scope):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
                root, _, rest = text.partition(".")
                if root in roots | local:
                    yield f"{(roots | local)[root]}.{rest}"


def private_attributes(tree):
    """Those of objects, which the code of _compat has from torch unless they are its own."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    found = {node.attr for node in attributes if is_private(node.attr) and ast.unparse(node.value) != "self"}
    return found - {"_handle"}  # which ctypes documents


@pytest.mark.parametrize("file", COMPAT, ids=lambda file: file.name)
def test_the_probe_lists_each_private_name_that_is_used(file):
    needs = [probe.NATIVE_OVERRIDES, *(need for each in NEEDS.values() for need in each)]
    listed = {f"{need.module}.{name}." for need in needs for name in ["", *need.names.split()]}
    mentioned = set(re.findall(r"\w+", repr(needs)))
    tree = ast.parse(file.read_text())

    def is_listed(path):
        path = re.sub(r"\.(__\w+__|get|items|keys|values)$", "", path)
        module, _, name = path.rpartition(".")
        in_source = any(need.module == module and name in re.findall(r"\w+", str(need.words)) for need in needs)
        return in_source or any(each.startswith(f"{path}.") for each in listed)

    unlisted = {path for path in torch_names(tree) if is_private(path) and not is_listed(path)}
    assert unlisted | (private_attributes(tree) - mentioned) == set(), "add these to NEEDS in _compat/probe.py"


def test_no_other_folder_names_a_private_module_of_torch():
    files = [file for file in PACKAGE.rglob("*.py") if file not in COMPAT]
    found = {
        (file.name, path) for file in files for path in torch_names(ast.parse(file.read_text())) if is_private(path)
    }
    assert found == set()


def planted(name):
    owner, _, attribute = name.rpartition(".")
    return without(pkgutil.resolve_name(owner), attribute)


def use(function, *args):
    result = function(*args)
    if isinstance(result, AbstractContextManager):
        with result:
            return None
    return result


NEEDED = {
    "torch._dynamo.output_graph.OutputGraph.call_user_compiler": (dynamo.watch_dynamo_graphs, print, print),
    "torch._dynamo.utils.counters": (inductor.cache_counters,),
    "torch._dynamo.reset": (dynamo.reset_compiler,),
    "torch._inductor.runtime.triton_heuristics.CachingAutotuner.bench": (inductor.watch_kernel_timing, print),
    "torch._inductor.codecache.FxGraphHashDetails": (caches.around_cache_keys, print),
    "torch._inductor.codecache.torch_key": (inductor.inductor_fingerprint,),
    "torch._inductor.aoti_compile_and_package": (aoti.compile_package, None, Path(), {}),
    "torch.utils.checkpoint._StopRecomputationError": (checkpoint.unwrap, torch.nn.ReLU()),
    "torch._C._get_fp32_precision_getter": (settings.read_settings,),
    "torch._decomp.decomposition_table": (tensors.decomposition, None),
}


@pytest.mark.parametrize("name", NEEDED)
def test_what_a_verdict_needs_raises_with_the_version_and_the_name(name):
    with planted(name):
        assert name in {each for names in probe.lacking().values() for each in names}
        with pytest.raises(UnsupportedTorchError, match=f"{re.escape(torch.__version__)}.*{re.escape(name)}"):
            use(*NEEDED[name])


OPTIONAL = [
    ("torch._inductor.compiler_bisector.CompilerBisector.do_bisect", (inductor.bisect_compiler, pytest.fail)),
    ("torch._inductor.async_compile.shutdown_compile_workers", (autotune.disposable_workers, 1)),
    ("torch._inductor.cpu_vec_isa.valid_vec_isa_list", (aoti.compiler_probed_meanwhile,)),
    ("torch._inductor.runtime.triton_heuristics.CachingAutotuner._make_launchers", (autotune.around_shrinking, print)),
]


@pytest.mark.parametrize(("name", "call"), OPTIONAL, ids=[name for name, _ in OPTIONAL])
def test_what_is_optional_warns_once_and_is_left_out(name, call, caplog):
    with planted(name), caplog.at_level(logging.WARNING):
        assert (use(*call), use(*call)) == (None, None)
        assert len(probe.lacking()) == 1
    assert [name in record.getMessage() for record in caplog.records] == [True]


def test_without_the_direct_loader_torchs_own_is_used(monkeypatch):
    monkeypatch.setattr(aoti, "load_package", lambda path, device_index: (path, device_index))
    with planted("torch.export.pt2_archive._package.AOTICompiledModel"):
        assert aoti.load_package_directly(Path("model.pt2"), 1) == (Path("model.pt2"), 1)


def test_a_reworded_log_message_is_noticed(monkeypatch):
    """Or dynamo would fall back to eager unheard."""
    source = probe._source
    monkeypatch.setattr(probe, "_source", lambda module: source(module).replace("hit config.", "reached config."))
    with probed_afresh(), pytest.raises(UnsupportedTorchError):
        use(dynamo.watch_fallbacks, print)


@pytest.mark.parametrize("module", ["torch._gone", "torch._gone.too"])
def test_a_module_that_is_gone_lacks_everything(module):
    assert len(list(Need(module, "one two.three", ("word",)).missing())) == 3
