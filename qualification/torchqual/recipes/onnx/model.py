"""An exported `.onnx` file as a callable."""

import importlib
import json
import os
import pkgutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from torchqual._compat.tensors import pytree
from torchqual._util.errors import DeclarationError, PackageError, first_line
from torchqual.recipes.packages.contract import Contract, TensorSpec
from torchqual.recipes.packages.handle import register_result_type

KEY, FORMAT = "torchqual", 1
"""In the file's own metadata."""
Provider = str | tuple[str, dict[str, str]]
Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Interface:
    """What turns a call of the target into ONNX's flat inputs, and its flat outputs into the target's result."""

    contract: Contract
    result_types: tuple[str, ...]
    result: str
    """The tree around the leaves, as torch writes it down."""
    constants: dict[int, bool | int | float | str | None]
    """The leaves that are no tensors, by position."""
    format: int = FORMAT


def require(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DeclarationError(f"onnx() needs {name}; install torchqual with its extra `onnx`") from error


def name_of(provider: Provider) -> str:
    return provider if isinstance(provider, str) else provider[0]


class OnnxModel:
    """Calls a file that `onnx()` exported, as the target was called. Any other call raises ContractError."""

    __module__ = "torchqual"  # which pickles then name

    def __init__(self, path: str | os.PathLike[str], providers: Sequence[Provider] = ("CPUExecutionProvider",)) -> None:
        self.path, self.providers = Path(path).resolve(), tuple(providers)
        self._session = self._open()
        self._interface = self._read_interface()
        self.contract = self._interface.contract
        for name in self._interface.result_types:
            register_result_type(pkgutil.resolve_name(name))
        self._result = pytree.treespec_loads(self._interface.result)
        self._paths = [path for path, spec in self.contract.inputs.items() if isinstance(spec, TensorSpec)]
        self._needed = {each.name for each in self._session.get_inputs()}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.path), self.providers)

    def __repr__(self) -> str:
        return f"OnnxModel({str(self.path)!r})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [tensor for tensor, _ in self.contract.admit(args, kwargs)]
        device = next((each.device for each in tensors if each.device.type != "cpu"), torch.device("cpu"))
        arrays = {path: each.numpy(force=True) for path, each in zip(self._paths, tensors, strict=True)}
        outputs = iter(self.run({path: array for path, array in arrays.items() if path in self._needed}))
        constants = self._interface.constants
        leaves = [
            constants[index] if index in constants else torch.from_numpy(next(outputs)).to(device)
            for index in range(self._result.num_leaves)
        ]
        return pytree.tree_unflatten(leaves, self._result)

    def run(self, feeds: Feeds) -> list[Any]:
        return self._session.run(None, feeds)

    def nodes_by_provider(self, feeds: Feeds) -> Counter[str]:
        """Who really runs the graph. ONNX Runtime gives the CPU each node that another provider cannot take."""
        with tempfile.TemporaryDirectory() as folder:
            session = self._open(profile=Path(folder, "profile"))
            session.run(None, feeds)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        return Counter(provider for event in events if (provider := event.get("args", {}).get("provider")))

    def _open(self, profile: Path | None = None) -> Any:
        runtime = require("onnxruntime")
        wanted, available = list(map(name_of, self.providers)), runtime.get_available_providers()
        if missing := [name for name in wanted if name not in available]:
            raise DeclarationError(f"this ONNX Runtime has no {missing[0]}; give `providers` from {available}")
        options = runtime.SessionOptions()
        # Or its threads go on spinning after a call, and slow down whatever the process does next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        try:
            session = runtime.InferenceSession(self.path, options, providers=list(self.providers))
        except Exception as error:  # its errors share no base class
            raise PackageError(f"ONNX Runtime cannot load {self.path}: {first_line(error)}") from error
        if failed := [name for name in wanted if name not in session.get_providers()]:
            raise PackageError(f"ONNX Runtime could not start {failed[0]}, and would run on the CPU instead")
        session.disable_fallback()
        return session

    def _read_interface(self) -> Interface:
        text = self._session.get_modelmeta().custom_metadata_map.get(KEY)
        if text is None:
            raise PackageError(f"{self.path} was not exported by onnx(); run it in a Variant(..., external=True)")
        if (version := json.loads(text)["format"]) > FORMAT:
            raise PackageError(f"{self.path} has format {version}; upgrade torchqual to read it")
        return msgspec.json.decode(text, type=Interface)
