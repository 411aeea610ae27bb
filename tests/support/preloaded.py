"""What every forked pytest run would otherwise spend seconds importing."""

import gc
import importlib

gc.disable()
for name in (
    "pytest",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch._inductor.runtime.triton_heuristics",
    "torch.export.passes",
    "torchqual.execute.phases",
    "torchqual.plugin.qualification",
    "torchqual.report.html",
    "torchqual.report.plots",
):
    importlib.import_module(name)
gc.freeze()
gc.enable()
