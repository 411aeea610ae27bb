"""Image and video files in a request to the decision engine."""

import json
import os

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from fixtures.decision import Engine, InvalidRequest, Request, UnsupportedRequest
from fixtures.decision.loading import load_network
from fixtures.decision.media import read_video
from fixtures.decision.samples import QUESTIONS, photo


@pytest.fixture(scope="module")
def network():
    return load_network(torch.device("cpu"))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "media" / "cats").mkdir(parents=True)
    return tmp_path / "media"


@pytest.fixture
def decide(network, root):
    def decide(images=(), video=None, **options):
        engine = Engine(lambda _: network, "cpu", **{"media_root": str(root), "video": True, **options})
        return engine.decide(Request("", QUESTIONS[:1], images, video))

    return decide


@pytest.fixture(scope="module")
def cat():
    return photo("chelsea").resize((60, 40))


def write_video(path, count, codec="MJPG"):
    """Frame n is red, at a level of 20 n."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), 12, (48, 32))
    for number in range(count):
        writer.write(np.full((32, 48, 3), (0, 0, 20 * number), np.uint8))
    writer.release()
    return path


def test_a_path_under_the_root_is_answered_as_its_image_is(decide, root, cat):
    cat.save(root / "cats" / "a cat ü.png")
    (root / "link.png").symlink_to("cats/a cat ü.png")
    expected = decide([cat]).answers
    for path in ("cats/a cat ü.png", root / "cats" / "a cat ü.png", "cats/../link.png"):
        assert decide([path]).answers == expected


def test_the_root_may_be_relative_or_a_link_and_is_in_the_provenance(network, root, cat, monkeypatch):
    cat.save(root / "cat.png")
    (root.parent / "link").symlink_to(root)
    monkeypatch.chdir(root.parent)
    engine = Engine(lambda _: network, "cpu", media_root="link")
    monkeypatch.chdir(root / "cats")
    assert engine.decide(Request("", QUESTIONS[:1], ["cat.png"])).images[0].given == cat.size
    assert json.loads(json.dumps(engine.provenance()))["settings"]["media_root"] == str(root.resolve())


def test_a_file_is_shown_upright_and_16_bit_grey_is_scaled(decide, root, cat):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    cat.transpose(Image.Transpose.ROTATE_90).save(root / "phone.png", exif=exif)
    assert decide(["phone.png"]).answers == decide([cat]).answers
    Image.fromarray(np.asarray(cat.convert("L")).astype(np.uint16) * 257).save(root / "scan.png")
    assert decide(["scan.png"]).answers == decide([cat.convert("L")]).answers


def test_no_path_leaves_the_root(decide, root, cat):
    outside = root.with_name("media-private")  # it starts as the root's name does
    outside.mkdir()
    cat.save(outside / "cat.png")
    write_video(outside / "clip.avi", 2)
    (root / "folder").symlink_to(outside)
    (root / "loop").symlink_to("loop")
    for name, argument in (("cat.png", lambda path: {"images": [path]}), ("clip.avi", lambda path: {"video": path})):
        (root / name).symlink_to(outside / name)
        for path in (f"../media-private/{name}", outside / name, name, f"folder/{name}", f"loop/../folder/{name}"):
            with pytest.raises(InvalidRequest, match="not a readable file under media_root"):
                decide(**argument(path))


def test_a_path_tells_nothing_of_what_exists_outside_the_root(decide, root, cat):
    cat.save(root / "cat.png")
    root.with_name("present").mkdir()
    first, second = (decide(images=[f"../{name}/../media/cat.png"]) for name in ("present", "absent"))
    assert first.answers == second.answers


def test_an_avi_file_that_is_cut_short_is_invalid(decide, root):
    whole = write_video(root / "clip.avi", 12).read_bytes()
    (root / "clip.avi").write_bytes(whole[:-1000])
    with pytest.raises(InvalidRequest):
        decide(video="clip.avi")


def test_every_file_that_cannot_be_read_is_named(decide, root, cat):
    os.mkfifo(root / "pipe")
    (root / "text.png").write_text("no image")
    cat.save(root / "cut.png")
    os.truncate(root / "cut.png", 900)
    paths = ["absent.png", "cats", "pipe", "text.png", "cut.png", "a\0b", "x" * 5000, ""]
    with pytest.raises(InvalidRequest) as caught:
        decide([*paths, cat], "absent.avi")
    assert [fault.kind for fault in caught.value.faults] == ["invalid"] * (len(paths) + 1)


def test_paths_without_a_root_and_giant_images_are_unsupported(decide, root, cat, monkeypatch):
    cat.save(root / "cat.png")
    with pytest.raises(UnsupportedRequest, match="media_root=") as caught:
        decide([root / "cat.png"], write_video(root / "clip.avi", 2), media_root=None)
    assert len(caught.value.faults) == 2
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(UnsupportedRequest, match="image 0 is too large"):
        decide(["cat.png"])


@pytest.mark.parametrize(("name", "codec"), [("clip.avi", "MJPG"), ("clip.mp4", "mp4v"), ("clip.mkv", "MJPG")])
def test_a_video_file_gives_rgb_frames_from_its_whole_length(root, name, codec):
    write_video(root / name, 10, codec).rename(root / "upload %d")
    frames = read_video("upload %d", root, 4)
    assert list(frames) == [0, 3, 6, 9]
    colours = [np.asarray(frame).mean((0, 1)) for frame in frames.values()]
    np.testing.assert_allclose(colours, [(20 * number, 0, 0) for number in frames], atol=8)
    assert list(read_video("upload %d", root, 16)) == list(range(10))


def test_a_video_file_is_answered_as_its_frames_are(decide, root):
    write_video(root / "clip.avi", 5)
    decision = decide(video="clip.avi", video_frames=3)
    assert [use.name for use in decision.images] == ["frame 0", "frame 2", "frame 4"]
    assert decision.answers == decide(video=list(read_video("clip.avi", root, 3).values())).answers
    with pytest.raises(UnsupportedRequest, match="video is off"):
        Engine(load_network, "cpu", media_root=root).decide(Request("", QUESTIONS, video="clip.avi"))


@pytest.mark.parametrize("content", [b"", b"RIFF\0\0\0\0AVI no frames", b"ffconcat version 1.0\nfile other.avi\n"])
def test_a_video_that_is_empty_broken_or_a_playlist_is_invalid(decide, root, content):
    write_video(root / "other.avi", 2)
    (root / "clip.avi").write_bytes(content)
    with pytest.raises(InvalidRequest, match="the video cannot be read"):
        decide(video="clip.avi")
