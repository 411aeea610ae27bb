"""The decision engine's life: replicas, warm-up and closing."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from regions_toys import Recorder
from torch.testing import assert_close

from fixtures.decision import Engine, EngineError, Question, Request
from fixtures.decision.loading import load_network
from fixtures.decision.network import compile_layers
from fixtures.decision.replicas import Pool, Replica, release_memory, replica_devices
from fixtures.decision.samples import QUESTIONS, probabilities, sample_requests
from torchqual.declare.target import intercept

CPU = torch.device("cpu")
TEXT = Request("A new upload.", QUESTIONS)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(("device", "replicas"), [("cpu", 2), ("cuda", torch.cuda.device_count() + 1)])
def test_more_replicas_than_gpus_is_an_error(device, replicas):
    with pytest.raises(ValueError, match=f"replicas={replicas} .*GPUs"):
        Engine(lambda _: pytest.fail("loaded"), device, replicas=replicas)


def test_all_replicas_are_every_gpu_from_the_given_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert [each.index for each in replica_devices(torch.device("cuda"), "all")] == [0, 1, 2]
    assert [each.index for each in replica_devices(torch.device("cuda:1"), "all")] == [1, 2]
    with pytest.raises(ValueError, match="needs 4 GPUs; there are 3"):
        replica_devices(torch.device("cuda:3"), "all")
    assert Engine(load_network, CPU, replicas="all").provenance()["devices"] == {"cpu": "cpu"}


def test_threads_spread_over_the_replicas():
    pool, together = Pool([Replica(CPU, name) for name in "abc"]), threading.Barrier(3)

    def call(_):
        with pool.least_busy() as replica, replica.held() as name:
            together.wait(timeout=20)  # passes only with all three held at once
            return name

    with ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(call, range(6))) == list("aabbcc")


def test_a_replica_serves_one_request_at_a_time_and_latency_counts_the_wait():
    network, inside, most = load_network(CPU), [], []

    def slow(module, args):
        inside.append(None)
        time.sleep(0.05)
        most.append(len(inside))
        inside.pop()

    network.register_forward_pre_hook(slow)
    engine = Engine(lambda _: network, CPU)
    with ThreadPoolExecutor(4) as threads:
        decisions = list(threads.map(engine.decide, [TEXT] * 4))
    assert most == [1] * 4
    assert max(decision.latency_s for decision in decisions) > 0.1


def test_after_the_warm_up_no_request_compiles():
    engine = Engine(lambda device: compile_layers(load_network(device), backend="eager"), CPU, video=True)
    assert engine.warm_up() > 0
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [len(engine.decide(request).answers) for request in sample_requests()] == [6, 6, 3, 1]


def test_compiled_replicas_do_not_share_one_recompile_limit():
    backend = Recorder()
    with torch._dynamo.config.patch(recompile_limit=1):
        for dtype in (torch.float32, torch.float64):  # another dtype needs another graph, as another GPU does
            layers = [torch.nn.Linear(2, 2, dtype=dtype) for _ in range(2)]
            compile_layers(SimpleNamespace(text=SimpleNamespace(layers=layers)), backend=backend)
            torch.nn.Sequential(*layers)(torch.ones(3, 2, dtype=dtype, requires_grad=True))
    assert backend.runs == [0, 0, 1, 1]


def test_close_waits_for_a_running_request_then_frees_the_weights():
    networks, running = [load_network(CPU)], threading.Event()
    weight = weakref.ref(networks[0].labels)

    def slow(module, args):
        running.set()
        time.sleep(0.2)

    networks[0].register_forward_pre_hook(slow)
    engine = Engine(lambda _: networks.pop(), CPU)
    with ThreadPoolExecutor(1) as threads:
        pending = threads.submit(engine.decide, TEXT)
        assert running.wait(20)
        engine.close()
        assert weight() is None
        assert len(pending.result().answers) == len(QUESTIONS)
    with pytest.raises(EngineError, match="closed"):
        engine.decide(TEXT)
    engine.close()


def test_a_failed_batch_is_freed_before_the_retry():
    network, scratch, alive = load_network(CPU), [], []

    def hungry(forward, args, kwargs):
        alive.extend(reference() is not None for reference in scratch)
        if len(args[0]) > 3:
            activations = torch.empty(8)
            scratch.append(weakref.ref(activations))
            raise torch.OutOfMemoryError
        return forward(*args)

    with intercept(network, "forward", hungry):
        Engine(lambda _: network, CPU).decide(TEXT)
    assert alive == [False, False]


@needs_gpu
def test_a_real_out_of_memory_error_is_survived_with_the_same_answers():
    device = torch.device("cuda", 0)
    network = load_network(device, "full", dtype=torch.float32)
    request = Request("word " * 300, [Question(f"q{n}", f"Is it {n}?", ("yes", "no")) for n in range(16)])

    def decide(batch_size):
        release_memory()
        torch.cuda.reset_peak_memory_stats(device)
        decision = Engine(lambda _: network, device, batch_size=batch_size, batch_tokens=2**16).decide(request)
        return decision, torch.cuda.max_memory_reserved(device), torch.cuda.max_memory_allocated(device)

    (_, enough_for_one, _), (whole, _, needed_by_all) = decide(1), decide(16)
    assert enough_for_one < needed_by_all
    total = torch.cuda.get_device_properties(device).total_memory
    before, errors = torch.cuda.get_per_process_memory_fraction(device), torch.cuda.memory_stats(device)["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((enough_for_one + needed_by_all) / 2 / total, device)
    try:
        capped = decide(16)[0]
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)
    assert torch.cuda.memory_stats(device)["num_ooms"] > errors
    assert (whole.halvings, capped.halvings > 0) == (0, True)
    assert_close(probabilities(capped), probabilities(whole), atol=1e-4, rtol=0)


@needs_gpu
def test_every_gpu_answers_alike_and_close_gives_the_memory_back():
    count = torch.cuda.device_count()

    def allocated():
        return sum(map(torch.cuda.memory_allocated, range(count)))

    engine = Engine(lambda device: load_network(device, dtype=torch.float32), "cuda", replicas="all")
    decisions = [engine.decide(TEXT) for _ in range(count)]
    assert [decision.device for decision in decisions] == [f"cuda:{index}" for index in range(count)]
    for decision in decisions:
        assert_close(probabilities(decision), probabilities(decisions[0]))
    weights, held = sum(parameter.nbytes for parameter in load_network(CPU).parameters()), allocated()
    engine.close()
    assert held - allocated() >= count * weights
