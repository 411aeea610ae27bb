"""Import this first in a new process, and Inductor makes its Triton kernels for the CPU, where they are interpreted."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch.utils._triton
from torch._inductor import config, scheduler

config.cpu_backend, config.compile_threads = "triton", 1
torch.utils._triton.has_triton = scheduler.has_triton = lambda: True
torch.utils._triton.triton_hash_with_backend = lambda: "interpreted"
