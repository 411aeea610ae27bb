"""The `onnx` recipe."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.export.graph_signature import ConstantArgument, OutputKind

from torchqual._compat.tensors import pytree
from torchqual._util.errors import DeclarationError
from torchqual._util.hashing import hash_file
from torchqual.declare.variant import Example, Variant
from torchqual.recipes.onnx.model import KEY, Interface, OnnxModel, Provider, name_of, require
from torchqual.recipes.packages.aoti import export_program, packaged
from torchqual.recipes.packages.contract import TensorSpec
from torchqual.recipes.packages.package_build import package_folder
from torchqual.recipes.packages.shipping import StrPath, delivered

DEFAULT_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
MOST_BYTES = 2**31 - 2**27
"""Of weights. One ONNX file holds 2 GiB."""


def onnx(
    dynamic_shapes: Any = None,
    *,
    providers: Sequence[Provider] | None = None,
    opset: int | None = None,
    path: StrPath | None = None,
) -> Variant:
    """Export the target on the example call to one `.onnx` file, and run that on ONNX Runtime.

    `dynamic_shapes` is as for `torch.export.export`, and `providers` as for an `InferenceSession`; by default they
    follow the device. The file is kept in the compile cache; `path` names a file to copy it to.
    """
    if providers is not None and (isinstance(providers, str) or not providers):
        raise DeclarationError(f"`providers` is {providers!r}; give a list such as ['CPUExecutionProvider']")

    def build(model: Any, example: Example) -> Any:
        file = delivered(example, lambda: export_onnx(model, example, dynamic_shapes, opset), path)
        handle = OnnxModel(file, providers or [DEFAULT_PROVIDERS[example.device.type]])
        return packaged(model, example.target, handle)

    names = providers and list(map(name_of, providers))
    settings = {"recipe": "onnx", "dynamic_shapes": dynamic_shapes, "providers": names, "opset": opset}
    return Variant(build, settings=settings, dynamic=dynamic_shapes is not None)


def export_onnx(model: Any, example: Example, dynamic_shapes: Any, opset: int | None) -> Path:
    for name in ("onnxscript", "onnxruntime"):
        require(name)
    program, description = export_program(model, example, dynamic_shapes)
    tensors = {path: spec for path, spec in description.contract.inputs.items() if isinstance(spec, TensorSpec)}
    weights = {id(each): each for each in program.state_dict.values()}.values()
    if sum(each.nbytes for each in weights) > MOST_BYTES:
        raise DeclarationError(
            "onnx() writes one file, which holds under 2 GiB of weights; qualify a part of the model"
        )
    if any(each.dtype == torch.bfloat16 for each in weights):
        raise DeclarationError("ONNX Runtime has few kernels for bfloat16; export the model in float32 or float16")
    results = [spec.arg for spec in program.graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    interface = Interface(
        description.contract,
        description.result_types,
        pytree.treespec_dumps(program.call_spec.out_spec),
        {index: each.value for index, each in enumerate(results) if isinstance(each, ConstantArgument)},
    )
    exported = torch.onnx.export(program, input_names=list(tensors), opset_version=opset, dynamo=True, verbose=False)
    assert exported
    exported.model.metadata_props[KEY] = msgspec.json.encode(interface).decode()
    with tempfile.TemporaryDirectory(dir=package_folder()) as scratch:
        exported.save(file := Path(scratch, "model.onnx"), external_data=False)
        return file.replace(package_folder() / f"{hash_file(file)[:32]}.onnx")
