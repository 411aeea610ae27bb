"""Dynamic metadata, bookkeeping and the size-helper shim."""

import sys
import threading
from collections import Counter, defaultdict
from types import ModuleType, SimpleNamespace

import pytest
import torch
from regions_toys import Block, Metadata, Recorder, Stack, forward_raises, inner, sample, step
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from torchqual import DeclarationError, regions
from torchqual.recipes.regions import RecompileLimitError, plain_int_shim

CONTEXT = SimpleNamespace(sample={"length": 0})
LOG, CALLS, LOCAL = [], 0, threading.local()


class ReadsItsOwnLength(Block):
    def forward(self, x):
        return self.ffn(x) / self.length


class ReadsTheContext(Block):
    def forward(self, x):
        return self.ffn(x) / CONTEXT.sample["length"]


@pytest.mark.parametrize(
    ("block", "dynamic", "graphs"),
    [
        (ReadsItsOwnLength, "len", 2),
        (ReadsItsOwnLength, "length", 1),
        (ReadsTheContext, "other.length", 2),
        (ReadsTheContext, "sample.length", 1),
    ],
)
def test_samples_share_a_graph_once_their_metadata_is_dynamic(block, dynamic, graphs):
    model, eager = Stack(block, depth=1), Stack(block, depth=1)
    handle = regions("blocks", dynamic=dynamic, backend="eager").install(model)
    with torch.compiler.config.patch(dynamic_sources="mine"):
        for length in (3, 5):
            inner(model).length = inner(eager).length = CONTEXT.sample["length"] = length
            assert_close(step(model, sample(length)), step(eager, sample(length)))
            assert torch.compiler.config.dynamic_sources == "mine"
    assert handle.graphs == graphs


def test_a_float_argument_never_goes_stale():
    class Clips(Block):
        def forward(self, x, limit):
            return self.ffn(x).clamp(-limit, limit) / limit

    model = Stack(Clips, depth=1)
    handle = regions("blocks", backend="aot_eager").install(model)
    for limit in (0.1, 0.2, 0.3):
        assert_close(model(sample(3), limit), Stack(Clips, depth=1)(sample(3), limit))
    assert handle.graphs == 3


def append(log, x):
    log.append(x.shape[0])


def add(log, x):
    log.add("ran")


def count(log, x):
    log["tokens"] += x.shape[0]


def note(log, x):
    log["last"] = x.shape[0]
    log.setdefault("all", []).append(x.shape[0])


def writer(write):
    class Writes(Block):
        def forward(self, x, metadata=None):
            if metadata is not None:
                write(metadata.log, x)
            return self.ffn(x).sin()

    return Writes


@pytest.mark.parametrize(
    ("write", "log", "expected"),
    [
        (append, [9], [9, 3, 3, 5, 5]),
        (add, {"old"}, {"old", "ran"}),
        (count, Counter(tokens=1), {"tokens": 17}),
        (count, defaultdict(int), {"tokens": 16}),
        (note, {"old": 1}, {"old": 1, "last": 5, "all": [3, 3, 5, 5]}),
    ],
)
def test_bookkeeping_is_merged_back_and_causes_no_recompile(write, log, expected):
    model, metadata = Stack(writer(write)), Metadata(log)
    regions("blocks", bookkeeping="metadata.log", recompile_limit=1, backend="eager").install(model)
    for length in (3, 5):
        step(model, sample(length), metadata=metadata)
    assert metadata.log is log
    assert log == expected, "a recomputation that stops early adds nothing"


def test_unnamed_bookkeeping_does_recompile():
    model = Stack(writer(append))
    regions("blocks", recompile_limit=1, backend="eager").install(model)
    with forward_raises(RecompileLimitError, match="log"):
        model(sample(3), Metadata())


def test_counters_on_the_module_and_whole_arguments_can_be_bookkeeping():
    class Counts(Block):
        calls = 10

        def forward(self, x, log):
            self.calls += 1
            log.append("ran")
            return self.ffn(x)

    model, log = Stack(Counts, depth=1), []
    regions("blocks", bookkeeping=["self.calls", "log"], recompile_limit=1, backend="eager").install(model)
    for _ in range(3):
        step(model, sample(3), log)
    assert (inner(model).calls, log) == (13, ["ran"] * 3)


@pytest.fixture
def trainer(monkeypatch):
    """A trainer's module, whose forward context is replaced at every step and is None between steps."""
    module = ModuleType("a_trainer.context")
    module.current = None
    exec("def get_context():\n    return current", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "a_trainer", ModuleType("a_trainer"))
    sys.modules["a_trainer"].context = module
    return module


def test_bookkeeping_can_be_in_another_modules_global(trainer):
    get_context = trainer.get_context

    class Logs(Block):
        def forward(self, x):
            get_context().log.append(x.shape[0])
            return self.ffn(x).sin()

    model = Stack(Logs)
    regions("blocks", bookkeeping="a_trainer.context.current.log", recompile_limit=1, backend="eager").install(model)
    for length in (3, 5):
        trainer.current = Metadata(log := ["old"] * length)
        assert_close(step(model, sample(length)), step(Stack(), sample(length)))
        assert trainer.current.log is log
        assert log == ["old"] * length + [length] * 2


def test_bookkeeping_can_be_a_global_of_the_forward_itself(monkeypatch):
    class Logs(Block):
        def forward(self, x):
            global CALLS
            CALLS += 1
            LOG.append(x.shape[0])
            LOCAL.log.append("ran")
            return self.ffn(x).sin()

    monkeypatch.setitem(globals(), "LOG", log := [9])
    monkeypatch.setitem(globals(), "CALLS", 10)
    model, LOCAL.log = Stack(Logs), []
    paths = ["LOG", f"{__name__}.LOG", "CALLS", "LOCAL.log"]  # the first two are one place
    regions("blocks", bookkeeping=paths, recompile_limit=1, backend="eager").install(model)
    for length in (3, 5):
        step(model, sample(length))
    assert LOG is log
    assert (LOG, CALLS, LOCAL.log) == ([9, 3, 3, 5, 5], 14, ["ran"] * 4)


def test_a_failed_call_leaves_the_bookkeeping_as_it_was():
    class Looks(Block):
        def forward(self, x, metadata, index):
            metadata.log.append("ran")
            return x[index]

    model, metadata = Stack(Looks, depth=1), Metadata(log := ["old"])
    regions("blocks", bookkeeping="metadata.log", backend="eager").install(model)
    with forward_raises(IndexError):
        model(sample(3), metadata, torch.tensor([7]))
    assert metadata.log is log
    assert log == ["old"]


def test_a_call_that_falls_back_writes_to_the_real_bookkeeping_once():
    model, metadata = Stack(writer(append), depth=1), Metadata()
    regions("blocks", bookkeeping="metadata.log", recompile_limit=1, on_limit="eager", backend="eager").install(model)
    model(sample(3))
    model(sample(5), metadata)
    assert metadata.log == [5]


@pytest.mark.parametrize(
    ("metadata", "message"), [(object(), "object has no 'log'"), (Metadata("text"), "is a str; name a list")]
)
def test_bad_bookkeeping_is_named(metadata, message):
    model = Stack()
    regions("blocks", bookkeeping="metadata.log").install(model)
    with forward_raises(DeclarationError, match=message):
        model(sample(3), metadata)


class Kernels:
    @staticmethod
    def tiles(length):
        return (length + 7) // 8

    @classmethod
    def grid(cls, length):
        return length // 2, True, None


def test_the_shim_turns_symints_into_ints_until_it_is_closed():
    def types():
        seen = []

        def kernel(x):
            seen.extend(map(type, (Kernels().tiles(x.shape[0]), *Kernels.grid(x.shape[1]))))
            return x

        make_fx(kernel, tracing_mode="symbolic")(torch.ones(20, 6))
        return seen

    before = dict(vars(Kernels))
    with plain_int_shim(Kernels, "tiles"), plain_int_shim(Kernels, "grid"):
        assert types() == [int, int, bool, type(None)]
    assert types()[:2] == [torch.SymInt, torch.SymInt]
    assert dict(vars(Kernels)) == before


def test_in_a_region_the_shimmed_size_is_a_guarded_constant():
    library = SimpleNamespace(tiles=Kernels.tiles)

    class Tiled(Block):
        def forward(self, x):
            return self.ffn(x) * library.tiles(x.shape[0])

    model, backend = Stack(Tiled, depth=1), Recorder()
    with plain_int_shim(library, "tiles"), regions("blocks", backend=backend).install(model):
        for length in (10, 15, 20):
            assert_close(model(sample(length)), Stack(Tiled, depth=1)(sample(length)))
    products = [[node for node in graph.graph.nodes if node.name.startswith("mul")][-1] for graph in backend.graphs]
    assert [node.args[1] for node in products] == [2, 3]


def test_the_shim_is_refused_twice_and_on_what_is_no_function():
    with plain_int_shim(Kernels, "tiles"), pytest.raises(DeclarationError, match=r"Kernels\.tiles already has"):
        plain_int_shim(Kernels, "tiles")
    plain_int_shim(Kernels, "tiles").close()
    with pytest.raises(DeclarationError, match=r"Kernels\.tile is not a function"):
        plain_int_shim(Kernels, "tile")
