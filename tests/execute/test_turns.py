"""Turns at a shared device. Another process stands in for a neighbouring build."""

import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from torchqual._util import turns
from torchqual._util.turns import sharing_device, taking_much_memory, turn

NEIGHBOUR = """
import fcntl, sys
with open(sys.argv[1], "a") as file:
    fcntl.flock(file, getattr(fcntl, sys.argv[2]) | fcntl.LOCK_NB)
    print("in", flush=True)
    sys.stdin.read()
"""


@contextmanager
def neighbour(lock, mode):
    """Yields whether it got its turn, which it then keeps."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR, lock, mode], text=True, **pipes) as process:
        yield process.stdout.readline() == "in\n"


@pytest.mark.parametrize(
    ("alone", "mode", "admitted"),
    [(False, "LOCK_SH", True), (False, "LOCK_EX", False), (True, "LOCK_SH", False), (True, "LOCK_EX", False)],
)
def test_models_run_side_by_side_and_a_kernel_is_timed_alone(tmp_path, alone, mode, admitted):
    lock = tmp_path / "device.lock"
    with sharing_device(lock):
        with turn(alone=alone), turn(), neighbour(lock, mode) as got_in:
            assert got_in == admitted
        with neighbour(lock, "LOCK_EX") as got_in:
            assert got_in


def test_a_neighbour_that_hangs_is_waited_for_once(tmp_path):
    lock = tmp_path / "device.lock"
    with sharing_device(lock):
        share = turns._shares[-1]
        share.patience, started = 0.2, time.monotonic()
        with neighbour(lock, "LOCK_EX"), turn():
            assert time.monotonic() - started >= 0.2
        assert share.patience == 0
        with turn():
            assert share.patience == turns.PATIENCE_S


def test_one_process_at_a_time_takes_much_memory_and_models_run_beside_it(tmp_path):
    lock, large = tmp_path / "device.lock", tmp_path / "device.large"
    with sharing_device(lock):
        with taking_much_memory(), neighbour(large, "LOCK_EX") as another, neighbour(lock, "LOCK_SH") as model:
            assert (another, model) == (False, True)
        with neighbour(large, "LOCK_EX") as another:
            assert another
