"""A wrong kernel's piece of the graph, as a script that needs torch alone."""

import pprint
import re
from collections.abc import Mapping
from pathlib import Path

import jinja2
import torch
from torch import Tensor

from torchqual._util.files import private_folder
from torchqual.explain.reproduce import plain_compile_kwargs
from torchqual.judge.kernels import describe
from torchqual.trial.kernels.inspector import MOST_KEPT_BYTES, Inspector


def leave_kernel_script(folder: Path, inspector: Inspector, settings: Mapping[str, object]) -> list[str]:
    """Returns notes."""
    if not (fault := inspector.first_fault):
        return [f"no script was written for the wrong kernel: its tensors are over {MOST_KEPT_BYTES // 2**20} MiB"]
    tensors = {name: value for name, value in fault.given.items() if isinstance(value, Tensor)}
    torch.save({"inputs": tensors, "wrong": fault.actual}, private_folder(folder) / "kernel.pt")
    template = jinja2.Template(
        Path(__file__).with_name("kernel_script.py.jinja").read_text(), keep_trailing_newline=True, trim_blocks=True
    )
    script = template.render(
        version=str(torch.__version__),
        finding=repr(describe(fault.kernel)),
        piece=fault.piece,
        steps={step.name: re.sub(r"torch\.b?float16", r"wide or \g<0>", step.expression) for step in fault.piece.steps},
        numbers={name: repr(value) for name, value in fault.given.items() if name not in tensors},
        inputs={
            name: f"{list(each.shape)}, {list(each.stride())}, {each.dtype}, {fault.devices[name]!r}"
            for name, each in tensors.items()
        },
        compile_kwargs=pprint.pformat(plain_compile_kwargs(settings) | {"dynamic": False}),
    )
    (folder / "kernel.py").write_text(script)
    return ["kernel.py in the failure's folder runs the wrong kernel's piece of the graph, with torch alone"]
