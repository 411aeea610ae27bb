import numpy as np
import pytest
import torch

from fixtures.clip import ClipError, read_frames, write_default_clip
from fixtures.composites import scene
from fixtures.matting.network import load_matting
from fixtures.matting.pipeline import FRAMES, SIDES, matte_clip


def test_the_trained_network_gives_the_clips_matte(tmp_path):
    size = (SIDES["smoke"],) * 2
    uncut = str(write_default_clip(tmp_path / "clip.avi", FRAMES, size))
    with torch.no_grad():
        alphas = matte_clip(load_matting(torch.device("cpu")), read_frames(uncut, FRAMES, size))
    truth = np.stack([scene(float(time), size)[1] for time in np.linspace(0, 1, FRAMES)])
    found, subject = alphas.float().numpy().squeeze() > 0.5, truth.squeeze() > 0.5
    assert (found & subject).sum() / (found | subject).sum() > 0.7  # calling everything subject scores 0.16


def test_a_users_clip_is_resized(tmp_path):
    clip = write_default_clip(tmp_path / "my clip ü.avi", 9, (48, 64))
    assert read_frames(str(clip), 8, (32, 32)).shape == (8, 3, 32, 32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "is not a file"),
        (lambda path: path.write_text("no video"), "is unreadable"),
        (lambda path: write_default_clip(path, 3, (32, 32)), "it has 3 frames, and 8 are needed"),
    ],
)
def test_a_bad_clip_is_named(tmp_path, make, message):
    make(tmp_path / "clip.avi")
    with pytest.raises(ClipError, match=message):
        read_frames(str(tmp_path / "clip.avi"), 8, (32, 32))


def test_the_suite_takes_a_clip_from_outside_the_checkout(pytestconfig, pytester, tmp_path, monkeypatch):
    clip = write_default_clip(tmp_path / "short.avi", 3, (32, 32))
    monkeypatch.chdir(pytestconfig.rootpath)
    with pytest.raises(pytest.UsageError, match="is too short"):
        pytester.parseconfigure("--clip", clip, "--collect-only", f"--qualify-report={tmp_path / 'report'}")
