"""A warm cache is never served stale: real builds before and after a change, on one folder."""

import os
import warnings
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import subclass_toy
import torch
from projects import UNTIMED, qualify, write
from torch._inductor import decomposition, lowering
from torch._inductor.codegen import cpp
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from torchqual._compat.inductor import cache_counters
from torchqual.runtimes.freshness import never_stale

aten = torch.ops.aten
X = torch.linspace(-1, 1, 16).view(4, 4)
internals = pytest.mark.internals

EDITED = """
FACTOR = int(os.environ["FACTOR"])
library = torch.library.Library("mine", "FRAGMENT")
library.define("composite(Tensor x) -> Tensor")
library.impl("composite", lambda x: FACTOR * x, "CompositeImplicitAutograd")

class Calls(nn.Module):
    def forward(self, x):
        return torch.ops.mine.composite(x)

class Composite(Net):
    variants = {"composite": inductor()}

    def model(self, device):
        return Calls()

    def test_fixture(self, compiled):
        assert compiled(torch.ones(8, 16)).unique().item() == FACTOR
"""


def test_an_edit_outside_the_graph_gets_the_verdict_of_a_fresh_build(tmp_path):
    write(tmp_path, EDITED)
    for factor in "23":
        ran = qualify(tmp_path, "--qualify-cache=gate", *UNTIMED, env=os.environ | {"FACTOR": factor})
        assert (ran.verdicts, ran.status) == ({"composite": "qualified"}, 0)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
    torch._dynamo.reset()


class Start:
    """One compile and call, as in a new process on the same cache folder."""

    def __init__(self, function, *args, began_empty=False, guarded=True):
        torch._dynamo.reset()
        before = cache_counters()
        with never_stale(began_empty=began_empty) if guarded else nullcontext() as self.passed_over:
            self.result = torch.compile(function, fullgraph=True)(*args or [X])
            if self.result.requires_grad:
                (self.result,) = torch.autograd.grad(self.result, args[0], torch.ones_like(self.result))
        self.counts = {name: count - before[name] for name, count in cache_counters().items()}


@contextmanager
def kernel_by_library():
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("cosh", lambda x: x @ x, "Autograd")
        yield


@contextmanager
def python_kernel():
    try:
        with mock.patch.dict(aten.cosh.default.py_kernels):
            aten.cosh.default.py_impl(torch._C.DispatchKey.Autograd)(lambda x: x @ x)
            yield
    finally:
        aten.cosh.default._dispatch_cache.clear()


@contextmanager
def added_decomposition():
    with mock.patch.dict(decomposition.decompositions, {aten.cosh.default: lambda x: x @ x}):
        decomposition.fast_random_decomps.cache_clear()
        yield
    decomposition.fast_random_decomps.cache_clear()


def generated_as_sine():
    return mock.patch.object(cpp.CppVecOverrides, "cosh", staticmethod(lambda x: f"{x}.sin()"))


def swapped_for_sine():
    return mock.patch.object(cpp.CppVecOverrides, "cosh", vars(cpp.CppVecOverrides)["sin"])


def lowered_as_sine():
    return mock.patch.dict(lowering.lowerings, {aten.cosh.default: lambda x: lowering.lowerings[aten.sin.default](x)})


@internals
@pytest.mark.parametrize(
    ("patched", "expected"),
    [
        (kernel_by_library, X @ X),
        (python_kernel, X @ X),
        (added_decomposition, X @ X),
        (generated_as_sine, X.sin()),
        (swapped_for_sine, X.sin()),
        (lowered_as_sine, X.sin()),
    ],
)
def test_a_patch_is_compiled_although_the_cache_is_warm_and_leaves_nothing_in_it(cache, patched, expected):
    Start(torch.cosh)
    with patched():
        start = Start(torch.cosh)
    torch.testing.assert_close(start.result, expected)
    assert start.passed_over
    after = Start(torch.cosh)
    torch.testing.assert_close(after.result, X.cosh())
    assert (after.counts["autograd_hit"], after.counts["graph_miss"], after.passed_over) == (1, 0, set())


@internals
@pytest.mark.parametrize("how", [{"began_empty": True}, {"guarded": False}], ids=["a timed run", "another program"])
def test_what_was_built_under_a_patch_is_not_served_once_that_is_gone(cache, how):
    def function(x):
        return x.cosh().t() if "guarded" in how else x.cosh().view(-1)

    with generated_as_sine():
        Start(function, **how)
        assert Start(function, **how).counts["autograd_hit"] == 1  # as a service restarts
    torch.testing.assert_close(Start(function).result, function(X))


@internals
def test_another_attention_switch_has_another_entry(cache):
    def attend(x):
        return scaled_dot_product_attention(x, x, x)

    x = X.view(1, 1, 4, 4)
    Start(attend, x)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
        assert Start(attend, x).counts["autograd_hit"] == 0
    assert Start(attend, x).counts["autograd_hit"] == 1


@pytest.fixture
def own():
    """Custom operators, whose code reads `own.power`. Changing that stands for an edit."""
    own = mock.Mock(power=2, fake=torch.empty_like)
    with torch.library._scoped_library("edited", "FRAGMENT") as library:
        for name in ("composite", "opaque"):
            library.define(f"{name}(Tensor x) -> Tensor")
        library.impl("composite", lambda x: x.matrix_power(own.power), "CompositeImplicitAutograd")
        library.impl("opaque", torch.clone, "CPU")
        torch.library.register_fake("edited::opaque", lambda x: own.fake(x), lib=library)
        torch.library.register_autograd("edited::opaque", lambda _, g: g.matrix_power(own.power), lib=library)
        yield own


@internals
def test_an_edited_custom_operator_is_traced_again(cache, own):
    for own.power in (2, 3):
        forward = Start(lambda x: torch.ops.edited.composite(x))
        backward = Start(lambda x: torch.ops.edited.opaque(x), X.clone().requires_grad_())
        torch.testing.assert_close(forward.result, X.matrix_power(own.power))
        torch.testing.assert_close(backward.result, torch.ones(4, 4).matrix_power(own.power))
        assert forward.passed_over == backward.passed_over == {"edited"}


@internals
def test_inductors_code_for_a_custom_operator_is_reused_until_its_fake_result_changes(cache, own):
    def function(x):
        return torch.ops.edited.opaque(x)

    Start(function, began_empty=True)
    assert Start(function).counts["graph_hit"] == 1
    own.fake = lambda x: torch.empty_like(x).t()
    with pytest.raises(AssertionError, match="stride"):
        Start(function)


@internals
def test_an_edited_tensor_subclass_is_traced_again(cache, monkeypatch):
    weight = subclass_toy.Scaled(torch.eye(4))
    for factor in (2, 3):
        monkeypatch.setattr(subclass_toy, "FACTOR", factor, raising=False)
        torch.testing.assert_close(Start(lambda x: x @ weight).result, factor * X)
