"""What keeps a verdict cheap, where only a GPU can show it."""

import pytest
import torch
from projects import UNTIMED, qualify_afresh, write

from torchqual._util.hashing import hash_tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_weights_hash_alike_on_the_gpu_and_on_the_host():
    large = torch.randn(3000, 2000)
    kinds = [large, large.T, large.view(2, -1), large.to(torch.float8_e4m3fn), large > 0, large[0, 0], large[:0]]
    on_host = {str(number): each for number, each in enumerate(kinds)}
    on_gpu = {name: each.cuda() for name, each in on_host.items()}
    assert hash_tensors(on_gpu) == hash_tensors(on_host)
    on_gpu["0"][-1, -1] += 1
    assert hash_tensors(on_gpu)["0"] != hash_tensors(on_host)["0"]


def test_a_golden_that_does_not_fit_is_made_piece_by_piece_and_the_build_is_forked(tmp_path):
    write(
        tmp_path,
        """
        from pathlib import Path

        def noting(model, example):
            Path("command").write_text(Path("/proc/self/cmdline").read_text())
            return inductor()(model, example)

        class Large(Qualification):
            variants = {"right": noting, "wrong": off_by(0.05)}
            kernels = False

            def model(self, device):
                # The weights take 512 MiB, and twice that in golden.
                torch.cuda.set_per_process_memory_fraction(900 * 2**20 / torch.cuda.mem_get_info()[1])
                layers = [nn.Linear(4096, 4096, device=device, dtype=torch.bfloat16) for _ in range(16)]
                return nn.Sequential(*(each for layer in layers for each in (layer, nn.RMSNorm(4096, None, False))))

            def inputs(self, device):
                return [torch.randn(8, 4096, device=device).bfloat16()]
        """,
    )
    ran = qualify_afresh(tmp_path, *UNTIMED, "--qualify-device=cuda")
    assert ran.verdicts == {"right": "qualified", "wrong": "failed"}
    assert "no_golden" not in ran.caveats("right")
    assert ran.result("right").outputs[0].noise
    assert "forking" in (tmp_path / "command").read_text()
