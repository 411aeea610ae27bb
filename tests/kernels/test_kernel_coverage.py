"""What is observed of the kernels, what is not, and that observing them changes nothing."""

import re

import pytest
import torch
from kernel_toys import assert_all_judged, figures, transformer
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F
from trials import caveats, declare, first, kinds, trial

from torchqual import inductor
from torchqual._compat import probe
from torchqual._compat.kernels.mapping import mapping_kernels
from torchqual.findings import CaveatKind, CheckId, Kind, Status
from torchqual.trial.kernels import graph_run, inspector

HALF = torch.bfloat16


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(16, 16)
        self.register_buffer("cache", torch.zeros(64, 16))
        self.register_buffer("length", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.cache.index_copy_(0, self.length + torch.arange(len(x)), self.key(x).tanh())
        self.length += len(x)
        return x.mul_(2) @ self.cache.T


def forget(self, model):
    model.cache.zero_()
    model.length.zero_()


def of(function, *shapes, dtype=HALF, **members):
    return declare(lambda: function, lambda: [tuple(torch.randn(shape).to(dtype) for shape in shapes)], **members)


def with_pass(change):
    return inductor(options={"post_grad_custom_post_pass": change})


@pytest.mark.internals
def test_the_map_changes_no_generated_code():
    declared = transformer()()
    model, (x,) = declared.model("cpu"), declared.inputs("cpu")

    def code():
        torch.compiler.reset()
        with torch.no_grad():
            (source,) = run_and_get_code(torch.compile(model, options={"fx_graph_cache": False}), x)[1]
        return [line for line in source.splitlines() if line.strip() and not line.lstrip().startswith("#")]

    with mapping_kernels():
        mapped = code()
    assert mapped == code()


def test_a_graph_from_the_cache_is_judged_without_compiling():
    trial(transformer(), inductor())
    again = trial(transformer(), inductor())
    assert (again.started.start.graph_hit, again.started.start.graph_miss) == (1, 0)
    assert_all_judged(again)


@pytest.mark.internals
def test_writes_in_place_are_judged_and_made_only_once():
    declared = declare(lambda: Cached().to(HALF), lambda: [torch.randn(4, 16).to(HALF)], reset=forget)
    found = trial(declared, inductor())
    assert_all_judged(found)
    assert found.started.candidate.source.length == 4
    assert not found.inspector.evidence().other_bits

    def doubling_is_off(graph):
        node = next(node for node in graph.nodes if node.target is torch.ops.aten.mul.Tensor and node.args[1] == 2)
        node.update_arg(1, 2.01)

    assert figures(trial(declared, with_pass(doubling_is_off))).wrong[0].operators == ["mul"]


def test_fp8_is_judged_in_an_fp32_model():
    def quantised(x, weight):
        scale = x.abs().amax() / 448
        return (x / scale).to(torch.float8_e4m3fn).float() @ weight * scale

    def other_format(graph):
        node = next(node for node in graph.nodes if node.args[1:2] == (torch.float8_e4m3fn,))
        node.update_arg(1, torch.float8_e5m2)

    declared = of(quantised, (32, 32), (32, 8), dtype=torch.float32)
    assert_all_judged(trial(declared, inductor()))
    assert figures(trial(declared, with_pass(other_format))).wrong


def test_ties_masks_and_computed_indices_raise_no_alarm():
    def awkward(x, table):
        masked = (x * 0.37 + 1.1).masked_fill(x < -1, -torch.inf)
        codes = (x.sigmoid() * 15.49).round().long()
        pooled = F.max_pool2d(x.relu()[None, None], 2)
        return masked.softmax(-1), table[codes].sum(), x.round().sort()[0], pooled, (x + table[0]).var(0)

    found = trial(of(awkward, (48, 64), (16,)), inductor())
    assert figures(found).judged == figures(found).total
    assert not figures(found).wrong


def test_a_quotient_that_is_nearly_whole_may_fall_either_way_and_another_divisor_may_not():
    def other_divisor(graph):
        for node in graph.nodes:
            if node.args[1:2] == (0.3,):
                node.update_arg(1, 0.31)

    declared = of(lambda x: (x // 0.3, x % 0.3), (256, 64))
    right = figures(trial(declared, inductor()))
    assert (right.judged, right.wrong) == (right.total, [])
    wrong = figures(trial(declared, with_pass(other_divisor))).wrong
    assert {each.operators[0] for each in wrong} & {"div", "floor_divide", "remainder"}


def test_a_small_step_of_a_fused_sum_is_judged_at_its_own_scale():
    def tanh_is_off(graph):
        (tanh,) = graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)
        with graph.inserting_after(tanh):
            scaled = graph.call_function(torch.ops.aten.mul.Tensor, (tanh, 1.01))
        scaled.meta = dict(tanh.meta)
        next(user for user in tanh.users if user is not scaled).replace_input_with(tanh, scaled)

    declared = of(lambda x, y: 2 * x + y.tanh(), (32, 32), (32, 32))
    assert_all_judged(trial(declared, inductor()))
    assert_all_judged(trial(declared, inductor(options={"emulate_precision_casts": True})))
    (wrong,) = figures(trial(declared, with_pass(tanh_is_off))).wrong
    assert wrong.operators[0] == "tanh"
    assert wrong.limit.measured == pytest.approx(0.01, rel=0.2)


def test_memory_that_a_kernel_leaves_unwritten_is_found():
    def skips_the_last_element(source):
        return re.sub(r"x0\s*<\s*static_cast<int64_t>\(4099L\)", "x0 < static_cast<int64_t>(4096L)", source)

    from torch._inductor.async_compile import AsyncCompile

    compile_cpp = AsyncCompile.cpp_pybinding
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            AsyncCompile,
            "cpp_pybinding",
            lambda self, types, code: compile_cpp(self, types, skips_the_last_element(code)),
        )
        (wrong,) = figures(trial(of(lambda x: x.sin().sin(), (4099,)), inductor())).wrong
    assert (wrong.limit.measured, wrong.limit.where) == (float("inf"), "[4096]")


def test_random_kernels_get_a_caveat_and_the_rest_are_judged():
    found = trial(of(lambda x, w: F.dropout(x @ w) @ w, (8, 8), (8, 8)), inductor())
    assert not found.judgement.findings
    assert CaveatKind.KERNELS_NOT_JUDGED in caveats(found.judgement)
    assert 2 <= figures(found).judged < figures(found).total


def test_a_torch_that_cannot_be_observed_gets_a_caveat(monkeypatch):
    monkeypatch.setitem(probe.NEEDS, probe.Feature.KERNEL_MAPS, (probe.Need("torch", "no_such_name"),))
    for cached in ("missing", "available"):
        monkeypatch.setattr(probe, cached, getattr(probe, cached).__wrapped__)
    monkeypatch.setattr("torchqual._compat.kernels.mapping.available", probe.available)
    judgement = trial(of(lambda x: x.sin().sin(), (4099,)), inductor()).judgement
    assert not judgement.findings
    assert caveats(judgement) == {CaveatKind.KERNELS_NOT_JUDGED}


def test_a_fault_of_our_own_is_incomplete(monkeypatch):
    monkeypatch.setattr(graph_run, "broken_limit", lambda *_: 1 / 0)
    judgement = trial(transformer(), inductor()).judgement
    assert kinds(judgement) == {(CheckId.KERNELS, Kind.INTERNAL)}
    assert first(judgement, "status") == (Status.INCOMPLETE,)


def test_a_graph_is_judged_at_a_limited_number_of_shapes(monkeypatch):
    monkeypatch.setattr(inspector, "MOST_SHAPES", 2)
    found = trial(transformer(lengths=(24, 25, 26, 27)), inductor(dynamic=True))
    assert (figures(found).shapes, found.inspector.evidence().skipped_shapes) == (2, 2)


def test_only_the_buffers_that_are_still_needed_are_held(monkeypatch):
    def deep(x, w):
        for _ in range(20):
            x = x @ w / 3
        return x

    held, see = [], graph_run.GraphRun.see

    def counting(run, stop, variables):
        see(run, stop, variables)
        held.append(len(run.seen))

    monkeypatch.setattr(graph_run.GraphRun, "see", counting)
    assert_all_judged(trial(of(deep, (8, 8), (8, 8)), inductor()))
    assert len(held) > 40
    assert (max(held), held[-1]) == (2, 0)
