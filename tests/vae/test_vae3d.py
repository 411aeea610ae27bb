"""Setting a VAE up, and the reference VAE's checkpoints."""

import copy
import logging
import pickle

import pytest
import torch
from torch import nn
from vae_toys import SIZE, SMOKE, Graphs, Posterior, PublicVae, Vae, channels_last, latent, video

from fixtures import video_vae
from fixtures.checkpoints import CheckpointError
from torchqual import DeclarationError, Example, set_up_vae, vae3d, warm_up_vae
from torchqual.recipes.vae.vae3d import SWITCH


@pytest.mark.parametrize(("vae_class", "methods"), [(Vae, ("_encode", "_decode")), (PublicVae, ("encode", "decode"))])
def test_three_paths_match_eager_on_channels_last_graphs_of_their_own(vae_class, methods, graphs):
    vae, eager, clip, z = vae_class(), vae_class(), video(3), latent(2)
    assert set_up_vae(vae, backend=graphs).methods == methods
    torch.testing.assert_close(vae.decode(latent=z), eager.decode(z))
    for encode in (vae.encode, vae.encode_dynamic):
        posterior = encode(clip)
        assert type(posterior) is Posterior
        torch.testing.assert_close(posterior.mean, eager.encode(clip).mean)
    assert [isinstance(each.shape[4], torch.SymInt) for each in graphs.videos] == [False, False, True]
    assert all(map(channels_last, [*graphs.videos[:2], vae.down.weight, vae.up.weight]))
    assert vae.state_dict().keys() == eager.state_dict().keys()


def test_static_stays_static_and_one_dynamic_graph_serves_every_size(graphs):
    vae, sizes = Vae(), [(8, 8), (8, 12), (14, 6)]
    set_up_vae(vae, backend=graphs)
    for size in sizes:
        assert vae.encode_dynamic(video(size=size)).mean.shape[3:] == (size[0] // 2, size[1] // 2)
    assert graphs.frame_count == 1
    for size in sizes:
        vae.encode(video(size=size))
    assert graphs.frame_count == 4


def test_the_default_mode_gives_way_to_the_callers_settings():
    assert vae3d().settings["mode"] == "max-autotune-no-cudagraphs"
    assert vae3d(mode="default").settings["mode"] == "default"
    assert "mode" not in vae3d(options={"max_autotune": True}).settings
    with pytest.raises(DeclarationError, match="takes no `dynamic`"):
        vae3d(dynamic=True)


def test_an_already_compiled_method_is_unwrapped(graphs):
    vae, theirs = Vae(), Graphs()
    vae._encode = torch.compile(vae._encode, backend=theirs)
    vae.decode = torch.compile(vae.decode, backend=theirs)
    set_up_vae(torch.compile(vae, backend=theirs), backend=graphs)
    assert vae._encode.method.__func__ is Vae._encode
    vae.encode_dynamic(video())
    vae.decode(latent())
    assert (graphs.frame_count, theirs.frame_count) == (2, 0)


def test_a_second_set_up_does_nothing(graphs):
    vae = Vae()
    first, method = set_up_vae(vae, backend=graphs), vae._decode
    assert set_up_vae(vae, backend="eager") is first
    assert vae._decode is method


def test_a_new_model_with_a_dead_ones_id_is_set_up(graphs):
    vae = Vae()
    set_up_vae(vae, backend="eager")
    # The same address and none of the state: what the allocator hands out after a collection.
    vars(vae).clear()
    vae.__init__()
    set_up_vae(vae, backend=graphs)
    vae.decode(latent())
    assert graphs.frame_count == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda vae: pickle.loads(pickle.dumps(vae))])
def test_a_copy_runs_on_its_own_weights(duplicate, graphs):
    vae = Vae()
    set_up_vae(vae, backend="eager")
    vae.encode_dynamic(video())
    other = duplicate(vae)
    for weight in other.parameters():
        weight.zero_()
    assert not other.encode_dynamic(video()).mean.any()
    assert vae.encode_dynamic(video()).mean.any()


def test_gradients_still_flow_when_asked_for(graphs):
    vae, eager, z = Vae(), Vae(), latent()
    set_up_vae(vae, backend=graphs)
    with torch.enable_grad():
        for model in (vae, eager):
            model.decode(z).square().sum().backward()
    torch.testing.assert_close(vae.up.weight.grad, eager.up.weight.grad)


def test_a_model_without_the_methods_is_refused():
    with pytest.raises(DeclarationError, match="Linear has no encode and no decode"):
        set_up_vae(nn.Linear(2, 2))
    with pytest.raises(DeclarationError, match="target = 'encode', not 'decode'"):
        vae3d(dynamic_encode=True)(Vae(), Example(target="decode"))
    with pytest.raises(DeclarationError, match="call set_up_vae"):
        warm_up_vae(Vae())


@pytest.mark.parametrize("cause", ["ROCm", SWITCH])
def test_on_rocm_or_by_the_switch_everything_stays_eager_and_says_so(cause, graphs, monkeypatch, caplog):
    if cause == SWITCH:
        monkeypatch.setenv(SWITCH, "1")
    else:
        monkeypatch.setattr(torch.version, "hip", "7.0")
    vae, clip = Vae(), video()
    with caplog.at_level(logging.WARNING):
        assert not set_up_vae(vae, backend=graphs).compiled
    report = warm_up_vae(vae, SIZE).raise_on_failure()
    assert cause in caplog.text
    assert cause in str(report)
    assert torch.equal(vae.encode_dynamic(clip).mean, Vae().encode(clip).mean)
    assert vae.down.weight.is_contiguous()
    assert graphs.frame_count == 0


@pytest.mark.parametrize("subfolder", ["", "vae"])
def test_a_checkpoint_replaces_the_seeded_weights(subfolder, tmp_path):
    saved = video_vae.load_vae(SMOKE, "cpu")
    saved.quant_conv.bias.fill_(3)
    saved.save_pretrained(tmp_path / subfolder)
    loaded = video_vae.load_vae({"size": "full", "checkpoints": {"vae": str(tmp_path)}}, "cpu")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())


def test_a_bad_checkpoint_names_its_cause(tmp_path):
    def load(path):
        video_vae.load_vae({**SMOKE, "checkpoints": {"vae": str(path)}}, "cpu")

    with pytest.raises(CheckpointError, match="is not a folder"):
        load(tmp_path / "absent")
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        load(tmp_path)
    (tmp_path / "config.json").write_text('{"_class_name": "AutoencoderKL"}')
    with pytest.raises(CheckpointError, match="holds a AutoencoderKL, not a AutoencoderKLWan"):
        load(tmp_path)
