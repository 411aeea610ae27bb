import sys

import pytest

from benchmarks.gate.__main__ import main


def test_the_gate_benchmark_does_not_pass_on_no_cases(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gate", "--groups", "systems", "--device", "cpu", "--only", "nowhere"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "no case that can run on cpu has 'nowhere' in its name" in capsys.readouterr().err
