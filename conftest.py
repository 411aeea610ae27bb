"""The ready suite's own options, which every reference system reads from `self.options`."""

import pytest

pytest_plugins = ["torchqual.plugin", "pytester"]

SYSTEMS = ("vae", "transformer", "decision", "language")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("suite", "the ready suite").addoption
    add("--size", choices=("smoke", "full"), help="full is production shapes (default: full on a GPU, smoke on a CPU)")
    add("--clip", metavar="PATH", help="a video file of your own (default: one composed from photos)")
    add(
        "--checkpoint",
        metavar="SYSTEM=NAME",
        action="append",
        default=[],
        help=f"real weights, by hub name or folder, for one of {', '.join(SYSTEMS)} (default: seeded weights)",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Refuse bad options before anything compiles."""
    for entry in config.option.checkpoint:
        system, _, name = entry.partition("=")
        if system not in SYSTEMS or not name:
            raise pytest.UsageError(f"--checkpoint {entry}: give SYSTEM=NAME, with one of {', '.join(SYSTEMS)}")
    if config.option.clip is not None:
        from fixtures.clip import ClipError, read_frames
        from fixtures.matting.pipeline import FRAMES

        try:
            read_frames(config.option.clip, FRAMES, (16, 16))
        except ClipError as error:
            raise pytest.UsageError(f"--clip: {error}") from None


def pytest_qualify_options(config: pytest.Config) -> dict[str, object]:
    option = config.option
    checkpoints = dict(entry.split("=", 1) for entry in option.checkpoint)
    options: dict[str, object] = {"clip": option.clip, "checkpoints": checkpoints}
    if option.size:
        options["size"] = option.size
    return options
