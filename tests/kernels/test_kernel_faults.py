"""Faults planted in real kernels are caught and put on their module, and correct twins qualify."""

import inspect

import pytest
import torch
from kernel_toys import (
    Block,
    Checkpointed,
    assert_all_judged,
    figures,
    in_backward,
    past_row,
    scaled,
    spoilt,
    transformer,
)
from trials import caveats, declare, first, kinds, swept, trial

from fixtures.kernel_faults import FAULTS, aten
from torchqual import Bounds, Sweep, aoti, inductor, regions
from torchqual._compat.inductor import inductor_settings
from torchqual.findings import CaveatKind, CheckId, Kind

ONLY_A_KERNEL = {(CheckId.KERNELS, Kind.KERNEL)}
MODULES = {
    "attention scale 5% off": "blocks.1",
    "a head lost": "blocks.1",
    "another epsilon": "blocks.1.norm",
    "another activation": "blocks.1.act",
}


@pytest.mark.internals
def test_every_kernel_of_a_correct_compile_is_judged_by_default():
    found = trial(transformer(lengths=(24, 24, 24)), inductor())
    assert_all_judged(found)
    assert (figures(found).graphs, figures(found).shapes) == (1, 1)
    assert not found.inspector.evidence().other_bits


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_the_output_hides_is_put_on_its_module(fault):
    found = trial(transformer(), spoilt(FAULTS[fault]))
    assert kinds(found.judgement) == ONLY_A_KERNEL
    assert figures(found).wrong[0].modules[0] == MODULES.get(fault, "blocks.1.down")


@pytest.mark.internals
def test_a_failure_names_the_kernel_its_operator_and_the_users_line():
    (wrong,) = figures(trial(transformer(), spoilt(scaled()))).wrong
    lines, start = inspect.getsourcelines(Block)
    assert (wrong.file, wrong.call, wrong.operators[0]) == (inspect.getfile(Block), 1, "addmm")
    assert "self.down(" in lines[wrong.line - start]
    assert wrong.kernels[-1] == "extern_kernels.addmm"
    assert wrong.limit.measured > wrong.limit.allowed


def test_opting_out_lets_the_fault_pass_with_a_caveat():
    judgement = trial(transformer(kernels=False), spoilt(scaled())).judgement
    assert not judgement.findings
    assert caveats(judgement) == {CaveatKind.KERNELS_NOT_JUDGED}


def test_fp32_kernels_are_judged_only_on_request():
    fault = spoilt(scaled(1.0002))
    unasked = trial(transformer(dtype=torch.float32), fault)
    assert (unasked.judgement.findings, unasked.judgement.caveats, figures(unasked).buffers) == ([], [], 0)
    assert kinds(trial(transformer(dtype=torch.float32, kernels=True), fault).judgement) == ONLY_A_KERNEL
    assert_all_judged(trial(transformer(dtype=torch.float32, kernels=True), inductor()))


def test_a_wrong_output_is_located_without_being_asked():
    found = trial(transformer(dtype=torch.float32), spoilt(scaled(2.0)))
    check, location = first(found.judgement, "check", "location")
    assert check is CheckId.ERROR
    assert "blocks.1.down" in location
    assert found.started.candidate.watch.graphs == 1


def test_right_kernels_excuse_no_wrong_output():
    def build(model, example):
        compiled = inductor()(model, example)
        return lambda x: compiled(x) * 1.1

    found = trial(transformer(), build)
    assert kinds(found.judgement) == {(CheckId.ERROR, Kind.VALUES)}
    assert figures(found).judged == figures(found).total


@pytest.mark.internals
def test_backward_kernels_are_judged():
    correct = trial(transformer(gradients=True), inductor())
    assert_all_judged(correct)
    assert figures(correct).graphs == 2
    assert figures(trial(transformer(gradients=True), spoilt(in_backward))).wrong[0].modules[0] == "blocks.1.down"


def test_a_dynamic_graph_is_judged_once_for_each_shape():
    declared = transformer(lengths=(24, 24, 31))
    correct = trial(declared, inductor(dynamic=True))
    assert_all_judged(correct)
    assert (figures(correct).graphs, figures(correct).shapes) == (1, 2)
    wrong = trial(declared, spoilt(past_row(48), dynamic=True))
    assert first(wrong.judgement, "kind", "call") == (Kind.KERNEL, 3)


def test_a_graph_that_a_dynamic_one_has_replaced_is_judged_too():
    declared = transformer(lengths=(24, 31))
    correct = trial(declared, inductor())
    assert_all_judged(correct)
    assert (figures(correct).graphs, correct.started.candidate.watch.graphs) == (2, 2)


def test_a_sweep_judges_kernels_at_its_own_shapes():
    declared = transformer(sweep=Sweep(sizes={"length": (26, 40)}, axes={0: {1: "length"}}, examples=3))
    assert kinds(swept(declared, spoilt(past_row(48), dynamic=True))[0]) == {(CheckId.SWEEP, Kind.KERNEL)}
    assert not swept(declared, inductor(dynamic=True))[0].findings


def test_regions_are_judged_once_for_all_their_blocks():
    declared = transformer(kind=Checkpointed, gradients=True)
    correct = trial(declared, regions("blocks"))
    assert_all_judged(correct)
    assert figures(correct).shapes == figures(correct).graphs == 2
    with inductor_settings(spoilt(in_backward, "down").settings["options"]):
        assert figures(trial(declared, regions("blocks"))).wrong[0].modules[0] == "down"


@pytest.mark.internals
def test_the_package_that_ships_is_observed():
    assert_all_judged(trial(transformer(), aoti()))


def test_a_fault_inside_a_package_is_put_on_its_module():
    found = trial(transformer(), spoilt(scaled(), recipe=aoti))
    assert kinds(found.judgement) == ONLY_A_KERNEL
    assert figures(found).wrong[0].modules == ["blocks.1.down"]


def test_an_fp32_activation_far_below_zero_is_no_false_alarm():
    """There 1 + erf cancels, and what is left of the kernel's polynomial has one sign."""
    declared = declare(torch.nn.GELU, lambda: [torch.randn(256, 256) * 0.3 - 3], kernels=True)
    assert_all_judged(trial(declared, inductor()))


def test_a_nan_that_a_kernel_loses_is_located():
    def cleaning(graph):
        for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
            with graph.inserting_before(node):
                kept = graph.call_function(aten.eq.Tensor, node.args * 2)
                zeros = graph.call_function(aten.full.default, ([4], 0.0), {"dtype": torch.float32, "device": "cpu"})
                node.args = (graph.call_function(aten.where.self, (kept, *node.args, zeros)),)

    inputs = [torch.tensor([1.0, torch.nan, 2.0, 3.0])]
    declared = declare(lambda: lambda x: x.tanh(), lambda: inputs, bounds=Bounds(finite=False))
    assert not trial(declared, inductor()).judgement.findings
    found = trial(declared, inductor(options={"post_grad_custom_post_pass": cleaning, "fx_graph_cache": False}))
    assert (first(found.judgement, "kind"), found.inspector.wrong[0].operators) == ((Kind.NON_FINITE,), ["tanh"])
