"""The decision engine's life: loading, replicas, warm-up, provenance and closing."""

import hashlib
import json
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fixtures.decision import Engine, EngineError, Question, Request
from fixtures.decision.loading import load_network, seeded_model
from fixtures.decision.replicas import Pool, Replica
from fixtures.decision.samples import QUESTIONS, probabilities, sample_requests
from torchqual import Example, inductor
from torchqual._util.devices import release_memory
from torchqual.declare.target import intercept

CPU = torch.device("cpu")
TEXT = Request("A new upload.", QUESTIONS)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def folder(tmp_path):
    for part in seeded_model("smoke"):
        part.save_pretrained(tmp_path)
    return tmp_path


def test_a_checkpoint_gives_its_answers_and_the_hashes_of_its_files(folder):
    engine = Engine(lambda device: load_network(device, checkpoint=str(folder)), CPU, batch_size=3)
    request = sample_requests()[1]
    assert_close(probabilities(engine.decide(request)), probabilities(Engine(load_network, CPU).decide(request)))
    provenance = json.loads(json.dumps(engine.provenance()))
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    assert provenance["model"]["files_sha256"] == hashes
    assert (provenance["settings"]["batch_size"], provenance["dtype"]) == (3, "float32")


def test_a_checkpoint_that_lacks_a_weight_or_is_another_model_is_refused(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="lacks weights, such as lm_head"):
        load_network(CPU, checkpoint=str(folder))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ValueError, match="holds a llama model"):
        load_network(CPU, checkpoint=str(folder))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"checkpoint": "someone/model"}, "not pinned"),
        ({"checkpoint": "someone/model@main"}, "not pinned"),
        ({"checkpoint": "./absent"}, "not a folder"),
        ({"size": "huge"}, "smoke, full"),
    ],
)
def test_a_model_that_is_not_named_exactly_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        load_network(CPU, **arguments)


def test_seeded_weights_neither_read_nor_move_the_callers_random_state():
    first = load_network(CPU).source
    state = torch.manual_seed(5).get_state()
    assert load_network(CPU).source == first
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("device", "replicas"), [("cpu", 2), ("cuda", torch.cuda.device_count() + 1)])
def test_more_replicas_than_gpus_is_an_error(device, replicas):
    with pytest.raises(ValueError, match=f"replicas={replicas} .*GPUs"):
        Engine(lambda _: pytest.fail("loaded"), device, replicas=replicas)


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
    variant = inductor(backend="eager", dynamic=True, fullgraph=True)
    engine = Engine(lambda device: variant(load_network(device), Example()), CPU, video=True)
    assert engine.warm_up() > 0
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [len(engine.decide(request).answers) for request in sample_requests()] == [6, 6, 3, 1]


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

    engine = Engine(lambda device: load_network(device, dtype=torch.float32), "cuda", replicas=count)
    decisions = [engine.decide(TEXT) for _ in range(count)]
    assert [decision.device for decision in decisions] == [f"cuda:{index}" for index in range(count)]
    for decision in decisions:
        assert_close(probabilities(decision), probabilities(decisions[0]))
    weights, held = sum(parameter.nbytes for parameter in load_network(CPU).parameters()), allocated()
    engine.close()
    assert held - allocated() >= count * weights
