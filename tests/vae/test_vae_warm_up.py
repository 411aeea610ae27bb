"""After the warm-up, no request that was declared compiles."""

import pytest
import torch
from torch import nn
from vae_toys import SIZE, SMOKE, PublicVae, Vae, latent, video

from fixtures import video_vae
from torchqual import DeclarationError, Example, WarmUpError, set_up_vae, vae3d, warm_up_vae
from torchqual.recipes.vae.vae3d import SWITCH


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_after_warm_up_no_declared_shape_compiles(autocast, graphs):
    vae = Vae()
    set_up_vae(vae, backend=graphs)
    report = warm_up_vae(vae, SIZE, autocast=autocast)
    assert [(shape.path, shape.frames, shape.size) for shape in report.warmed] == [
        *(("encode", frames, SIZE) for frames in (1, 9)),
        *(("decode", frames, SIZE) for frames in (1, 2)),
        *(("encode_dynamic", frames, size) for frames in (1, 9) for size in (SIZE, SIZE[::-1])),
    ]
    assert (report.failed, graphs.frame_count) == ((), 6)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), torch.autocast("cpu", enabled=bool(autocast)):
            vae.encode(video(9))
            vae.encode(video(9)[:, :, 4:5])
            vae.encode(torch.randn(1, *SIZE, 3).permute(0, 3, 1, 2)[:, :, None])
            for frames in (1, 9, 4):
                vae.encode_dynamic(video(frames, size=(20, 10)))
            assert vae.decode(latent(2)).dtype == (autocast or torch.float32)
    assert graphs.frame_count == 6


@pytest.mark.parametrize(("encode", "decode"), [(None, torch.bfloat16), (torch.bfloat16, None)])
def test_each_half_is_warmed_under_its_own_autocast_and_input_dtype(encode, decode, graphs):
    vae, halves = Vae(), {"encode": encode, "decode": decode}
    set_up_vae(vae, backend=graphs)
    warm_up_vae(vae, SIZE, encode_frames=(1,), decode_frames=(1,), autocast=halves, dtype=halves).raise_on_failure()
    assert graphs.frame_count == 3
    for call, given, dtype in (
        (vae.encode, video(), encode),
        (vae.encode_dynamic, video(), encode),
        (vae.decode, latent(), decode),
    ):
        with torch.autocast("cpu", enabled=bool(dtype)):
            call(given.to(dtype))
    assert graphs.frame_count == 3


def test_a_vae_that_loops_over_chunks_is_warmed_for_each_declared_clip_at_any_size(graphs):
    class Chunked(Vae):
        def _encode(self, video):
            chunks = [video[:, :, 1 + 4 * index : 5 + 4 * index] for index in range((video.shape[2] - 1) // 4)]
            return torch.cat([self.down(chunk) for chunk in (video[:, :, :1], *chunks)], dim=2)

    vae, eager = Chunked(), Chunked()
    set_up_vae(vae, backend=graphs)
    warm_up_vae(vae, SIZE, encode_frames=(), decode_frames=(), dynamic_frames=(1, 5, 9)).raise_on_failure()
    assert graphs.frame_count == 3
    for clip in (video(1, (6, 6)), video(5, (20, 10)), video(9, (4, 14))):
        torch.testing.assert_close(vae.encode_dynamic(clip).mean, eager.encode(clip).mean)
    assert graphs.frame_count == 3


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.ConvTranspose3d(5, 2, (1, 2, 4), stride=(1, 2, 4)), nn.Conv3d(2, 3, 1))

    def decode(self, latent):
        return self.layers(latent)


def test_a_vae_that_only_decodes_is_compiled_and_warmed(graphs):
    vae, z = vae3d(backend=graphs)(Decoder(), Example(target="decode")), torch.randn(1, 5, 2, 4, 3)
    report = warm_up_vae(vae, SIZE).raise_on_failure()
    assert [(shape.path, shape.frames) for shape in report.warmed] == [("decode", 1), ("decode", 2)]
    torch.testing.assert_close(vae.decode(z), Decoder().decode(z))
    assert graphs.frame_count == 2
    assert not hasattr(vae, "encode_dynamic")
    assert [shape.path for shape in warm_up_vae(vae, SIZE, encode_frames=(1,)).failed] == ["encode"]


def test_a_latent_shape_that_cannot_be_found_can_be_given(graphs):
    vae = Decoder()
    set_up_vae(vae, backend=graphs)
    with pytest.raises(WarmUpError, match="none is known to give 10"):
        warm_up_vae(vae, (8, 10)).raise_on_failure()
    warm_up_vae(vae, (8, 10), decode_frames=(1,), latent_shape=(5, 4, 3)).raise_on_failure()
    assert [tuple(each.shape) for each in graphs.videos] == [(1, 5, 1, 4, 3)]


@pytest.mark.parametrize("drop", [delattr, lambda vae, name: setattr(vae, name, None)], ids=["deleted", "None"])
def test_wan_without_its_encoder_warms_only_decode(drop, graphs, monkeypatch):
    monkeypatch.setenv(SWITCH, "1")  # which shapes are run is the point, and tracing Wan takes seconds
    vae, seen = video_vae.load_vae(SMOKE, "cpu"), []
    drop(vae, "encoder")
    set_up_vae(vae)
    vae.post_quant_conv.register_forward_pre_hook(lambda module, args: seen.append(args[0].shape))
    assert [shape.path for shape in warm_up_vae(vae, (32, 48)).raise_on_failure().warmed] == ["decode"] * 2
    assert seen[-1] == video_vae.latents(SMOKE, "cpu")[0].shape


def test_a_vae_that_only_encodes_is_compiled_and_warmed(graphs):
    vae = type("Encoder", (PublicVae,), {"decode": None})()
    assert set_up_vae(vae, backend=graphs).methods == ("encode",)
    report = warm_up_vae(vae, SIZE, encode_frames=(1,)).raise_on_failure()
    assert {shape.path for shape in report.warmed} == {"encode", "encode_dynamic"}


def test_more_shapes_than_the_recompile_limit_all_run_compiled(graphs):
    vae = Vae()
    set_up_vae(vae, backend=graphs)
    with torch._dynamo.config.patch(recompile_limit=1):
        warm_up_vae(vae, SIZE, encode_frames=(), decode_frames=(1, 2, 3), dynamic_sizes=()).raise_on_failure()
        assert torch._dynamo.config.recompile_limit == 1
    assert graphs.frame_count == 3


def test_a_failure_is_returned_with_its_exception_and_the_rest_warms(graphs):
    vae = Vae()
    set_up_vae(vae, backend=graphs)
    report = warm_up_vae(vae, SIZE, encode_frames=(1,), decode_frames=(), dynamic_sizes=[(1, 1), SIZE])
    assert [shape.size for shape in report.warmed] == [SIZE, SIZE]
    with pytest.raises(WarmUpError, match="encode_dynamic 1×1×1 failed") as caught:
        report.raise_on_failure()
    assert isinstance(caught.value.__cause__, RuntimeError)


def test_a_suppressed_compile_error_is_a_failure(graphs):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    vae = Vae()
    set_up_vae(vae, backend=broken)
    with torch._dynamo.config.patch(suppress_errors=True):
        report = warm_up_vae(vae, SIZE, encode_frames=(1, 9), decode_frames=(), dynamic_sizes=())
    assert not report.warmed
    assert "BackendCompilerFailed" in str(report)


def test_a_shape_that_compiles_on_every_call_is_a_failure(graphs):
    class Counting(Vae):
        calls = 0

        def _decode(self, latent):
            self.calls += 1
            return self.up(latent) * self.calls

    vae = Counting()
    set_up_vae(vae, backend=graphs)
    report = warm_up_vae(vae, SIZE, encode_frames=(1,), decode_frames=(1,), dynamic_sizes=())
    assert [shape.path for shape in report.failed] == ["decode"]
    assert "compiles again on every call" in str(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 480}, "size: 480 is not a"),
        ({"dynamic_sizes": (8, 8)}, "dynamic_sizes: 8 is not a"),
        ({"encode_frames": (0,)}, "encode_frames: 0 is not a positive"),
        ({"decode_frames": 2}, "decode_frames: 2 is not a list"),
        ({"dynamic_frames": (1.0,)}, "dynamic_frames: 1.0 is not a positive"),
        ({"latent_shape": (4, 6)}, "latent_shape: .* is not"),
        ({"autocast": True}, "autocast=True"),
        ({"autocast": {"encode": torch.float32, "decode": None}}, "give torch.bfloat16"),
        ({"autocast": {"decoder": torch.bfloat16}}, "one for 'encode' and 'decode'"),
    ],
)
def test_bad_shapes_are_refused_before_anything_runs(arguments, message, graphs):
    vae = Vae()
    set_up_vae(vae, backend=graphs)
    with pytest.raises(DeclarationError, match=message):
        warm_up_vae(vae, **arguments)
    assert graphs.frame_count == 0


def test_wan_warms_without_graph_breaks_and_its_variant_encodes_dynamically(graphs):
    eager, vae = video_vae.load_vae(SMOKE, "cpu"), video_vae.load_vae(SMOKE, "cpu")
    stand_in = vae3d(dynamic_encode=True, backend=graphs, fullgraph=True)(vae, Example(target="encode"))
    warm_up_vae(vae, (32, 48), encode_frames=(), decode_frames=(1,)).raise_on_failure()
    for image in video_vae.reference_images(SMOKE, "cpu"):
        found, wanted = stand_in.encode(image).latent_dist, eager.encode(image).latent_dist
        assert type(found) is type(wanted)
        torch.testing.assert_close(found.mean, wanted.mean, atol=0.02, rtol=0)
    vae.decode(video_vae.latents(SMOKE, "cpu")[0][:, :, :1], return_dict=False)
    assert graphs.frame_count == 2
