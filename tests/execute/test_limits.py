"""Jobs are sized by a container's limits."""

import os

import pytest

from torchqual._util.limits import available_bytes, usable_cores

VERSION_2 = {
    "self": "0::/pod/job",
    "pod/cpu.max": "50000 100000",
    "pod/job/cpu.max": "max 100000",
    "pod/job/memory.max": "1000",
    "pod/job/memory.current": "700",
    "pod/job/memory.stat": "anon 500\ninactive_file 200",
}
# Without a namespace of its own, a container is told the host's path, and has its own group mounted at the top.
VERSION_1 = {
    "self": "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
    "cpu,cpuacct/cpu.cfs_quota_us": "100000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "500",
}


def machine(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder, folder / "self"


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_the_tightest_group_counts(tmp_path, files):
    assert (usable_cores(*machine(tmp_path, files)), available_bytes(*machine(tmp_path, files))) == (1, 500)


@pytest.mark.parametrize("files", [{}, {"self": "0::/", "cpu.max": "max 100000", "memory.max": "max"}])
def test_without_limits_the_machine_counts(tmp_path, files):
    assert usable_cores(*machine(tmp_path, files)) == len(os.sched_getaffinity(0))
    assert available_bytes(*machine(tmp_path, files)) > 2**20
