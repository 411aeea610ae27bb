"""The reference systems get inputs as production makes them, and not only noise."""

import torch

from fixtures import video_transformer, video_vae
from fixtures.clip import read_frames
from fixtures.decision.samples import sample_requests
from fixtures.matting.pipeline import FRAMES
from fixtures.training.model import checkpointed_wan
from fixtures.training.steps import batches, train_step

CPU = torch.device("cpu")
SMOKE = {"size": "smoke"}


def test_the_sampler_gives_the_transformer_padded_prompts():
    transformer, filled_rows = video_transformer.load_transformer(SMOKE, CPU), []

    def note(module, args, kwargs):
        filled_rows.append(kwargs["encoder_hidden_states"][0].any(1).tolist())

    transformer.register_forward_pre_hook(note, with_kwargs=True)
    (noise,) = video_transformer.requests(SMOKE, CPU)[2]
    assert video_transformer.sample(SMOKE, transformer, noise).isfinite().all()
    assert filled_rows[:2] == [[True] * 4 + [False] * 12, [True] + [False] * 15]


def test_the_clips_have_a_black_frame_and_a_saturated_one():
    frames = read_frames(None, FRAMES, (32, 32))
    assert not frames[1].any()
    assert (frames[2] == 255).float().mean() > 0.4 > (frames[0] == 255).float().mean()
    (clip,) = video_vae.clips(SMOKE, CPU)
    assert (clip[:, :, 1] == -1).all()
    assert (clip[:, :, 2] == 1).float().mean() > 0.4


def test_the_reference_images_have_black_bars_and_saturated_areas():
    _, boxed, bright = video_vae.reference_images(SMOKE, CPU)
    assert (boxed[..., :12, :] == -1).all()
    assert boxed[..., 12:-12, :].std() > 0
    assert 0.4 < (bright == 1).float().mean() < 1


def test_training_has_padded_captions_and_masks_its_padded_frames():
    samples = batches("smoke", CPU, torch.float32)
    assert [int((~batch["text"][0].any(1)).sum()) for batch in samples] == [3, 0, 4]
    assert [int((~batch["mask"]).sum()) for batch in samples] == [0, 2, 1]

    model, outputs = checkpointed_wan("smoke", CPU, torch.float32), []
    model.register_forward_hook(lambda module, args, output: outputs.append(output[0].detach()))
    batch = samples[1]
    loss = train_step(model, **batch)
    errors = (outputs[0] - (batch["noise"] - batch["latents"])).square()
    torch.testing.assert_close(loss, errors[:, :, :3].mean())


def test_the_decision_engine_is_shown_a_black_picture_and_a_white_one():
    pictures = [picture for request in sample_requests() for picture in (*request.images, *(request.video or ()))]
    assert {(0, 0), (255, 255)} <= {picture.convert("L").getextrema() for picture in pictures}
