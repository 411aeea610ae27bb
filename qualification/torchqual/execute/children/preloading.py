"""What the fork server does once for all children."""

import ctypes
import importlib
import os
import threading
from unittest.mock import patch

import torch

from torchqual._compat.inductor import import_compiler, inductor_fingerprint

DRIVER_NOT_INITIALISED = 3


def preload() -> bool:
    """Whether the process may still fork."""
    with patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):  # or asking for a GPU starts its driver
        importlib.import_module("torchqual.execute.phases")
        import_compiler()
        inductor_fingerprint()  # which reads all of torch's source, once
    return threading.active_count() == 1 and not torch.version.hip and not _driver_has_started()


def _driver_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != DRIVER_NOT_INITIALISED
