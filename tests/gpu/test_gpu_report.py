"""What the report says of CUDA graphs and of the device's kernels."""

import gzip
import json

import pytest
import torch
from projects import UNTIMED, qualify_afresh, write

from torchqual.report.measured import TRACES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SUITE = """
from torchqual.metrics import agreement, cosine, kl, psnr

class Graphed(Net):
    variants = {"graphed": inductor(mode="reduce-overhead")}
    metrics = [agreement(at_least=0.9), cosine(at_least=0.999), kl(at_most=1e-6), psnr(at_least=60)]

class OnTheHost(nn.Module):
    def forward(self, x):
        return x.sin().cpu().cumsum(0).cuda().cos()

class Refused(Net):
    variants = {
        "refused": inductor(options={"triton.cudagraphs": True, "graph_partition": False}),
        "split": inductor(options={"triton.cudagraphs": True, "graph_partition": True}),
    }

    def model(self, device):
        return OnTheHost()
"""


def test_refused_cuda_graphs_are_explained_also_on_a_cache_hit(tmp_path):
    write(tmp_path, SUITE)
    options = "--qualify-device=cuda", "--qualify-cache=cache", *UNTIMED, "-k", "Refused"
    first, cached = (qualify_afresh(tmp_path, *options, report=name) for name in ("first", "cached"))
    for variant in ("refused", "split"):
        assert len(first.result(variant).slowdowns.cuda_graphs) == 1
        assert cached.result(variant).build.graph_hit
        assert cached.result(variant).slowdowns == first.result(variant).slowdowns
    assert "cpu" in first.result("refused").slowdowns.cuda_graphs[0].reason


def test_a_profile_has_the_devices_kernels_and_metrics_hold(tmp_path):
    write(tmp_path, SUITE)
    ran = qualify_afresh(tmp_path, "--qualify-device=cuda", "--qualify-profile", "-k", "Graphed")
    result = ran.result("graphed")
    assert (result.verdict, result.slowdowns.cuda_graphs, len(result.metrics)) == ("qualified", [], 4)
    for side, generated in ((result.profile.eager, False), (result.profile.compiled, True)):
        events = json.loads(gzip.decompress((ran.folder / TRACES / side.trace).read_bytes()))["traceEvents"]
        on_device = {
            event["name"][:200] for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
        }
        assert {each.name for each in side.kernels} <= on_device
        assert any(each.name.startswith("triton") for each in side.kernels) == generated
        assert side.total_s > 0
