"""The `torchqual` command: check, report, diff and history."""

import argparse
import os
import shlex
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from torchqual._util.errors import ReportError
from torchqual._util.files import write_text
from torchqual._util.report_files import DEFAULT_REPORT, PAGE, is_report_of
from torchqual._util.version import __version__
from torchqual.cli.scaffold import RECIPES, ScaffoldError, declaration_source
from torchqual.report import baseline, github, terminal, text, verdict
from torchqual.report.folder import ReportFolder, replace_with_incomplete
from torchqual.report.history import tracks_of
from torchqual.report.measured import TRACES
from torchqual.report.model import Verdict
from torchqual.report.serialise import read_report


def main(argv: list[str] | None = None) -> int:
    """Exits 0 for qualified or no regression, 1 otherwise, and 4 for a wrong call, as pytest does."""
    given = sys.argv[1:] if argv is None else argv
    parser = _parser()
    try:
        args, rest = parser.parse_known_args(given)
    except SystemExit as refused:
        if refused.code:
            _withdraw_report(given)
        raise
    args.command = shlex.join(["torchqual", *given])
    if rest and args.run is not _check:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return args.run(args, [each for each in rest if each != "--"])
    except (ReportError, ScaffoldError, OSError) as error:
        print(terminal.line(f"torchqual: error: {error}"), file=sys.stderr)
        _withdraw_report(given)
        return 4


def _withdraw_report(given: list[str]) -> None:
    """A `check` that is refused must not leave an earlier verdict to be read as its own."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--qualify-report", nargs="?")
    parser.add_argument("--qualify-baseline", nargs="?")
    known = parser.parse_known_args(given)[0]
    folder = Path(known.qualify_report or DEFAULT_REPORT).expanduser()
    if given[:1] == ["check"] and not (known.qualify_baseline and is_report_of(Path(known.qualify_baseline), folder)):
        replace_with_incomplete(folder, ["torchqual", *given])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchqual", description="May this compiled model ship in place of the eager one?"
    )
    parser.add_argument("--version", action="version", version=f"torchqual {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    check = commands.add_parser(
        "check",
        help="qualify a model that has no test file",
        epilog="Other options go to pytest: --qualify-device, --qualify-report, -m 'not benchmark' and so on.",
        allow_abbrev=False,
    )
    check.set_defaults(run=_check)
    add = check.add_argument
    add(
        "factory", metavar="MODULE:FACTORY", help="a function or class that returns the model; MODULE may be a .py file"
    )
    add("--arg", action="append", default=[], metavar="[KEY=]VALUE", help="an argument for the factory")
    add(
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]SHAPE[:DTYPE[:HIGH]]",
        help="a random argument, such as 1x3x224x224, or 1x8..64:int64:1000 for 8 to 64 integers below 1000",
    )
    add("--inputs", action="append", default=[], metavar="FILE", help="saved calls: .pt, .safetensors, .npy or .npz")
    add(
        "--recipe",
        action="append",
        default=[],
        choices=list(RECIPES),
        help="default: inductor, unless --package is given",
    )
    add("--package", action="append", default=[], metavar="PT2", help="an existing package to qualify")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="cast the model and its floating-point inputs")
    add("--cast", choices=("float16", "bfloat16"), help="qualify each recipe in this dtype against the model as it is")
    add("--target", default="forward", help="the method or submodule to compile (default: forward)")
    add("--write", metavar="FILE", type=Path, help="also keep the matching test file, such as test_model.py")

    report = commands.add_parser("report", help="render a report, or merge several", allow_abbrev=False)
    report.set_defaults(run=_report)
    report.add_argument("reports", nargs="+", type=Path, metavar="JSON", help="a report's JSON, or its folder")
    report.add_argument(
        "-o", "--output", type=Path, default=Path("reports/merged"), metavar="DIR", help="default: reports/merged"
    )

    diff = commands.add_parser("diff", help="list what changed between two reports")
    diff.set_defaults(run=_diff)
    diff.add_argument("old", type=Path)
    diff.add_argument("new", type=Path)

    history = commands.add_parser("history", help="draw each variant's figures over several runs", allow_abbrev=False)
    history.set_defaults(run=_history)
    add = history.add_argument
    add("reports", nargs="+", type=Path, metavar="JSON", help="a report's JSON, or its folder")
    add("--order", choices=("time", "torch", "given"), default="time", help="of the runs (default: time)")
    add("-o", "--output", type=Path, default=Path("reports/history.html"), metavar="HTML", help="default: %(default)s")
    return parser


def _check(args: argparse.Namespace, pytest_args: list[str]) -> int:
    source = declaration_source(args)
    with tempfile.TemporaryDirectory(prefix="torchqual-check-") as scratch:
        if args.write and (
            args.write.suffix != ".py" or (args.write.exists() and args.write.read_bytes() != source.encode())
        ):
            raise ScaffoldError(f"--write {args.write}: name a .py file that does not exist yet")
        file = args.write or Path(scratch, "test_model.py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source, encoding="utf-8")
        arguments = [
            str(file),
            "-p",
            "torchqual.plugin",
            "-q",
            "--benchmark-quiet",
            f"--qualify-report={DEFAULT_REPORT}",
        ]
        if not args.write:
            # Without a kept file, the surrounding project's pytest settings and conftest.py have no say.
            arguments += ["-c", os.devnull, "--rootdir", scratch, "--confcutdir", scratch, "-p", "no:cacheprovider"]
            arguments += [f"--qualify-command={args.command}"]
        return _run_pytest([*arguments, *pytest_args])


def _run_pytest(arguments: list[str]) -> int:
    """In this process, so that however it ends, its children end too. SIGTERM cleans up as Ctrl-C does."""
    import pytest

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(pytest.main([*arguments, "-W", "ignore::pytest.PytestAssertRewriteWarning"]))
    finally:
        signal.signal(signal.SIGTERM, before)


def _report(args: argparse.Namespace, _: list[str]) -> int:
    merged = verdict.merge([read_report(path) for path in args.reports])
    with closing(ReportFolder(args.output)) as folder:
        folder.write(merged, [(path if path.is_dir() else path.parent) / TRACES for path in args.reports])
    github.write_job_summary(merged)
    print(f"torchqual: {text.overall(merged)}", *terminal.summary(merged), f"report: {args.output / PAGE}", sep="\n")
    return 0 if merged.verdict is Verdict.QUALIFIED else 1


def _diff(args: argparse.Namespace, _: list[str]) -> int:
    changes = baseline.diff(read_report(args.old), read_report(args.new))
    for change in sorted(changes, key=lambda change: not change.regression):
        print(f"{'regression' if change.regression else 'change':<10}  {terminal.line(change.text)}")
    worse = sum(change.regression for change in changes)
    print(f"{len(changes)} changed, {worse} for the worse")
    return 1 if worse else 0


def _history(args: argparse.Namespace, _: list[str]) -> int:
    from torchqual.report.html import render_history

    if args.output.suffix != ".html" or args.output.name == PAGE:
        raise ReportError(f"-o {args.output}: name an .html file other than a report's own {PAGE}")
    tracks = tracks_of([read_report(path) for path in args.reports], args.order)
    write_text(args.output, render_history(tracks))
    for track in tracks:
        for move in track.moves:
            changed = f"; {'; '.join(move.differences)}" if move.differences else ""
            way = "worse" if move.worse else "better"
            print(terminal.line(f"{way:<6}  {track.label}: {track.sentence(move)}{changed}"))
    moved = sum(bool(track.moves) for track in tracks)
    print(f"{moved} of {text.counted(len(tracks), 'variant')} moved", f"history: {args.output}", sep="\n")
    return 0
