"""Where the decision engine's weights come from, and that they are the expected ones."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fixtures.checkpoints import CheckpointError
from fixtures.decision import Engine, checkpoint
from fixtures.decision.loading import load_network, seeded_model
from fixtures.decision.samples import probabilities, sample_requests

CPU = torch.device("cpu")


def hashes_of(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def damage(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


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
    assert (provenance["model"]["files_sha256"], provenance["model"]["verified"]) == (hashes_of(folder), False)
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
        ({"sha256": {}}, "none is named"),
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


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: damage(folder / "model.safetensors"), "model.safetensors has SHA-256"),
        (lambda folder: damage(folder / "config.json"), "config.json has SHA-256"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: (folder / "added_tokens.json").write_text("{}"), "added_tokens.json is not listed"),
    ],
)
def test_a_checkpoint_must_match_the_hashes_that_are_given(folder, spoil, message):
    expected = hashes_of(folder)
    assert checkpoint.fetch_verified(str(folder), expected)[1].verified
    spoil(folder)
    with pytest.raises(CheckpointError, match=message):
        load_network(CPU, checkpoint=str(folder), sha256=expected)


@pytest.mark.parametrize("name", [checkpoint.SMOLVLM, f"{checkpoint.SMOLVLM}@{checkpoint.PINNED[checkpoint.SMOLVLM]}"])
def test_the_pinned_model_is_verified_without_being_asked(folder, monkeypatch, name):
    monkeypatch.setattr(checkpoint, "snapshot_download", lambda *_, **__: folder)
    with pytest.raises(CheckpointError, match=r"model\.safetensors has SHA-256"):
        load_network(CPU, checkpoint=name)


@pytest.mark.parametrize("damaged", ["config.json", "model.safetensors"])
def test_files_in_the_hubs_cache_are_verified_against_their_blobs_names(tmp_path, damaged):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "commit"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    git_name, large_name = "ce013625030ba8dba906f756967f9e9ca394464a", hashlib.sha256(b"hello\n").hexdigest()
    for name, blob in (("config.json", git_name), ("model.safetensors", large_name)):
        (blobs / blob).write_bytes(b"hello\n")
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert checkpoint.fetch_verified(str(snapshot))[1].verified
    damage(snapshot / damaged)
    with pytest.raises(CheckpointError, match=f"{damaged} differs"):
        load_network(CPU, checkpoint=str(snapshot))
