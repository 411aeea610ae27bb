"""The gate under Hugging Face's real `spaces` package, with a scheduler of the test's own on the loopback address."""

import importlib.util
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from gated_models import WEIGHT_BYTES

pytestmark = [
    pytest.mark.skipif(
        not importlib.util.find_spec("spaces"), reason="needs `pip install spaces`, which brings gradio"
    ),
    pytest.mark.skipif(not torch.version.cuda, reason="spaces needs a CUDA build of torch, though no GPU"),
    pytest.mark.xdist_group("gate"),
]

SERVICE = """
import json, spaces, spaces.zero.torch as zero, torch
from gated_models import INPUTS, service_model
from torchqual import startup_gate
from torchqual.gate.swap import swap

def run(model, *args):
    import spaces  # as the module of a Space's pipeline does
    assert not spaces.config.Config.zero_gpu
    return model(*args)

# Only the driver is missing. The emulation of CUDA, the forked worker, its queues and the client are real.
zero.init = zero.move = lambda *args, **kwargs: None
model = service_model()
result = startup_gate(model, INPUTS, run=run, lease=spaces.GPU(duration=600), strict=True)
served = spaces.GPU(lambda: model(*INPUTS[1]).tolist())()
torch.testing.assert_close(torch.tensor(served), service_model()(*INPUTS[1]))

# What a Space does between the gate and its first request: it packs the tensors of its emulated GPU to disk.
emulated, other = service_model().cuda(), torch.ones(5).cuda()
released = swap(emulated, "forward", model.forward, keep=())
weight = emulated.first.weight
print(json.dumps([result.backend, model.forward.loaded, released, weight.device.type, zero.pack()]))
"""


@pytest.fixture
def scheduler():
    """Grants every lease, and notes the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(self.path.partition("?")[0])
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"idle": false, "nvidiaIndex": 0, "nvidiaUUID": "GPU-0", "allowToken": "test"}')

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_one_lease_validates_and_a_later_one_serves(scheduler, tmp_path):
    url, requests = scheduler
    (tmp_path / "cgroup").write_text("0::/test\n")
    environment = os.environ | {
        "SPACES_ZERO_GPU": "true",
        "SPACES_ZERO_DEVICE_API_URL": url,
        "ZEROGPU_PROC_SELF_CGROUP_PATH": str(tmp_path / "cgroup"),
        "HOME": str(tmp_path),  # where it packs tensors, and prunes downloads
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "GRADIO_ANALYTICS_ENABLED": "False",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    done = subprocess.run([sys.executable, "-c", SERVICE], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == ["aoti", False, WEIGHT_BYTES, "cuda", 5 * 4]
    assert requests == ["/schedule", "/allow", "/release"] * 2
