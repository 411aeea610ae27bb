"""Qualifying without timing, against a bare script or against fewer calls. The two sides run one after the other.

small   four small variants on a warm cache
large   an 8B model on empty caches, with its kernels judged and without
memory  the peak host memory for ten times the calls
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

HERE = Path(__file__).parent


def script(name: str) -> list[str]:
    return [sys.executable, "-P", str(HERE / f"{name}.py")]


def qualifying(name: str, folder: Path, *options: str) -> list[str]:
    # With none of this repository's settings, as in a user's project.
    alone = ["-c", os.devnull, f"--rootdir={folder}", "--noconftest", "-ptorchqual.plugin"]
    options = ("-m", "not benchmark", f"--qualify-report={folder / 'report'}", *options)
    return [sys.executable, "-m", "pytest", "-q", *alone, str(HERE / f"{name}.py"), *options]


def cache_in(folder: Path) -> dict[str, str]:
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}


def seconds(command: list[str], variables: Mapping[str, str]) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started


def peak_bytes(command: list[str], variables: Mapping[str, str]) -> int:
    """Of the whole process tree, with mapped files. A page that processes share counts once."""
    peak = 0
    with psutil.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in tree))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{command} exited with status {process.returncode}")
    return peak


def small(folder: Path) -> None:
    sides = script("small"), qualifying("small", folder)
    _, *warm = [[seconds(command, cache_in(folder)) for command in sides] for _ in range(8)]
    bare, ours = map(statistics.median, zip(*warm, strict=True))
    print(f"the script takes {bare:.1f} s and qualifying {ours:.1f} s: {ours / bare:.2f}×")


def large(folder: Path) -> None:
    bare = seconds(script("large"), cache_in(folder / "script"))
    print(f"the script takes {bare:.1f} s", flush=True)
    for name, variables in (("with", {}), ("without", {"WITHOUT_KERNELS": "1"})):
        ours = seconds(qualifying("large", folder), cache_in(folder / name) | variables)
        print(f"qualifying {name} its kernels judged takes {ours:.1f} s: {ours / bare:.2f}×", flush=True)


def memory(folder: Path) -> None:
    commands = [qualifying("calls", folder, f"--qualify-option=calls={count}") for count in (1, 5, 50)]
    _, few, many = (peak_bytes(command, cache_in(folder)) / 2**20 for command in commands)  # the first one compiles
    print(f"5 calls take {few:,.0f} MiB and 50 take {many:,.0f} MiB: {many / few:.2f}×")


if __name__ == "__main__":
    measures = {each.__name__: each for each in (small, large, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=list(measures))
    with tempfile.TemporaryDirectory() as scratch:
        measures[parser.parse_args().measure](Path(scratch))
