"""What the regions tell a trainer about their calls."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from regions_toys import Stack, sample, step

from torchqual import regions
from torchqual.recipes.regions import Event


def test_diagnostics_count_every_outcome_and_reach_the_callback():
    model, events = Stack(depth=1), []
    handle = regions("blocks", backend="aot_eager", on_event=events.append).install(model)
    step(model, sample(3))
    with torch.no_grad(), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(3, 5))
    assert events == [
        Event("blocks.0", "forward", True, "attempted"),
        Event("blocks.0", "forward", True, "returned"),
        Event("blocks.0", "recompute", True, "attempted"),
        Event("blocks.0", "recompute", True, "early_stop"),
        Event("blocks.0", "forward", False, "attempted"),
        Event("blocks.0", "forward", False, "failed"),
    ]
    assert handle.diagnostics.counts() == dict.fromkeys(events, 1)
    assert json.loads(json.dumps(handle.diagnostics.rows()))[0] == {
        "region": "blocks.0",
        "phase": "forward",
        "grad": False,
        "outcome": "attempted",
        "error": None,
        "context": {},
        "count": 1,
    }
    with pytest.raises(ValueError, match=r"no region is 'blocks\.9'"):
        handle.diagnostics.count("failed", region="blocks.9")
    with pytest.raises(ValueError, match="events have no 'mode'"):
        handle.diagnostics.count("failed", mode="eager")


def test_a_reset_returns_one_steps_counts_and_keeps_the_graphs():
    model = Stack()
    handle = regions("blocks", backend="eager", recompile_limit=1).install(model)
    steps = []
    for calls in (1, 2):
        for _ in range(calls):
            step(model, sample(3))
        steps.append(handle.diagnostics.reset())
    assert [each.count("returned", phase="forward") for each in steps] == [2, 4]
    assert (handle.diagnostics.rows(), handle.graphs) == ([], 1)


def test_events_carry_the_callers_context_also_from_another_thread():
    model, events = Stack(depth=1), []
    diagnostics = regions("blocks", backend="eager", on_event=events.append).install(model).diagnostics
    for number in range(3):
        with diagnostics.context(step=number), ThreadPoolExecutor(1) as autograd:
            with diagnostics.context(sample="cat"):
                loss = model(sample(3)).sum()
            autograd.submit(loss.backward).result()
    assert [event.context for event in events[:4]] == [{"step": 0, "sample": "cat"}] * 2 + [{"step": 0}] * 2
    assert [(row["count"], row["context"]["step"]) for row in diagnostics.rows()] == [(3, 2)] * 4
    model(sample(3))
    assert events[-1].context == {}
    with pytest.raises(TypeError, match="not Tensor"), diagnostics.context(loss=loss):
        pass


def test_a_failure_and_a_fallback_carry_their_cause():
    model = Stack(depth=1)
    diagnostics = regions("blocks", backend="eager", recompile_limit=1, on_limit="eager").install(model).diagnostics
    model(sample(3)), model(sample(2, 3))
    with diagnostics.context(step=7), torch.no_grad(), pytest.raises(RuntimeError) as caught:
        model(torch.ones(3, 5))
    rows = {row["outcome"]: row for row in json.loads(json.dumps(diagnostics.rows()))}
    assert (rows["failed"]["error"], rows["failed"]["context"]) == (f"RuntimeError: {caught.value}", {"step": 7})
    assert "recompile limit" in rows["fallback"]["error"]
    assert rows["returned"]["error"] is None


def test_a_broken_callback_does_not_hide_the_regions_error():
    def on_event(event):
        if event.outcome == "failed":
            raise OSError("the log is full")

    model = Stack()
    regions("blocks", on_event=on_event).install(model)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"(?s)cannot be multiplied.*the log is full"):
        model(torch.ones(3, 5))
