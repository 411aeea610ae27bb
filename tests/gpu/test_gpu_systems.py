"""Regions and the VAE's warm-up with Triton kernels, CUDA graphs and autograd's own threads."""

import pytest
import torch
from regions_toys import Stack, sample
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fixtures import video_vae
from fixtures.training.model import checkpointed_wan
from fixtures.training.steps import batches, train_step
from torchqual import regions, set_up_vae, warm_up_vae
from torchqual._compat.checkpoint import whole_block_cuda_graphs_fail
from torchqual.recipes.regions import plan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda")


def test_regions_count_flops_and_label_events_in_autograds_thread():
    def backward(model):
        model.zero_grad()
        loss = model(sample(3).cuda()).square().sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        assert counter.get_total_flops() > 0
        return [parameter.grad for parameter in model.parameters()]

    def whole_step(model):
        with FlopCounterMode(display=False) as counter:
            model(sample(3).cuda()).square().sum().backward()
        return counter.get_total_flops()

    model, eager = Stack().cuda(), Stack().cuda()
    with regions("blocks", recompile_limit=1).install(model) as handle:
        for step in range(2):
            with handle.diagnostics.context(step=step):
                assert_close(backward(model), backward(eager))
            counts = handle.diagnostics.reset().counts()
            assert {event.context["step"] for event in counts if event.phase == "recompute"} == {step}
            assert "fallback" not in {event.outcome for event in counts}
            assert whole_step(model) == whole_step(eager)
            assert handle.diagnostics.reset().count("fallback") == 4
        assert handle.graphs == 1


def test_after_the_warm_up_no_clip_compiles_under_either_halfs_autocast():
    vae, autocast = video_vae.load_vae({"size": "smoke"}, CUDA).float(), {"encode": None, "decode": torch.bfloat16}
    set_up_vae(vae, mode="default")
    arguments = {"encode_frames": (), "decode_frames": (1,), "dynamic_frames": (5,), "autocast": autocast}
    print(warm_up_vae(vae, (32, 48), **arguments).raise_on_failure())
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in ((40, 40), (64, 24)):
            encoded = vae.encode_dynamic(torch.rand(1, 3, 5, *size, device=CUDA)).latent_dist.mean
            assert encoded.shape == (1, 4, 3, size[0] // 2, size[1] // 2)
        with torch.autocast("cuda", torch.bfloat16):
            assert vae.decode(torch.randn(1, 4, 1, 16, 24, device=CUDA)).sample.isfinite().all()


@pytest.fixture
def fresh_cuda_graphs():
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_cuda_graphs")
def test_whole_block_cuda_graphs_are_refused_exactly_where_they_fail(monkeypatch):
    def losses(model):
        batch = batches("smoke", CUDA, torch.float32)[0]
        return [train_step(model, **batch).item() for _ in range(5)]  # warm-up, recording, then replays

    monkeypatch.setattr(plan, "whole_block_cuda_graphs_fail", lambda: False)
    model, eager = (checkpointed_wan("smoke", CUDA, torch.float32) for _ in range(2))
    with regions("blocks", cuda_graphs=True).install(model):
        if whole_block_cuda_graphs_fail():
            with pytest.raises(RuntimeError, match="observed an input tensor deallocate"):
                losses(model)
        else:
            assert losses(model) == pytest.approx(losses(eager), rel=1e-3)
