"""Snapshots, ranks and another runtime, where the model is on a GPU."""

import pytest
import torch
from projects import UNTIMED, qualify_afresh, write

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = "--qualify-device=cuda"


@pytest.mark.parametrize("origin", ["cpu", "cuda"])
def test_a_snapshot_from_either_device_holds_until_an_operator_moves(origin, tmp_path):
    write(
        tmp_path,
        """
        if os.environ.get("UPGRADED"):
            nn.GELU.forward = lambda self, x: x * (1.5 * x).sigmoid() + 0.05

        class Trained(Net):
            variants, gradients = {"trained": traced}, True

            def inputs(self, device):
                return [torch.randn(2000, 16).to(device)]

            def run(self, model, x):
                return model(x).square().mean()

        class Choosing(Net):
            variants = {"choosing": traced}

            def model(self, device):
                net = super().model(device).bfloat16()
                return lambda x: net(x).topk(3)

            def inputs(self, device):
                return [torch.randn(2000, 16).bfloat16().to(device)]
        """,
    )
    options = *UNTIMED, "--qualify-snapshot=snapshots"
    qualify_afresh(tmp_path, *options, f"--qualify-device={origin}", "--qualify-snapshot-update")
    assert qualify_afresh(tmp_path, *options, CUDA).verdicts == {"trained": "qualified", "choosing": "qualified"}
    moved = qualify_afresh(tmp_path, *options, CUDA, env={"UPGRADED": "1"})
    assert moved.verdicts == {"trained": "failed", "choosing": "failed"}
    assert set(moved.kinds("trained")) == set(moved.kinds("choosing")) == {"snapshot"}


def test_a_rank_runs_on_nccl(tmp_path):
    write(
        tmp_path,
        """
        class Own(nn.Sequential):  # under DDP, torch compiles none of its own modules
            def forward(self, x):
                return super().forward(x).tanh()

        class DataParallel(Net):
            variants, ranks, gradients = {"jit": inductor(), "wrong": off_by(1e-3)}, 1, True

            def model(self, device):
                assert "nccl" in torch.distributed.get_backend()
                return nn.parallel.DistributedDataParallel(Own(*super().model(device)))
        """,
    )
    assert qualify_afresh(tmp_path, CUDA, *UNTIMED).verdicts == {"jit": "qualified", "wrong": "failed"}


def test_onnx_runs_only_on_the_provider_that_was_asked_for(tmp_path):
    has_provider = "CUDAExecutionProvider" in pytest.importorskip("onnxruntime").get_available_providers()
    write(
        tmp_path,
        """
        from torchqual import onnx

        class Exported(Net):
            variants = {"host": onnx(providers=["CPUExecutionProvider"]), "default": onnx()}
        """,
    )
    verdicts = qualify_afresh(tmp_path, CUDA, *UNTIMED).verdicts
    assert verdicts == {"host": "qualified", "default": "qualified" if has_provider else "incomplete"}
