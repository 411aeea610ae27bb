"""The test file that matches a `torchqual check` command. Users' text enters it only through repr."""

import argparse
import ast
import keyword
import math
import re
from pathlib import Path
from typing import Any

RECIPES = {
    "inductor": "inductor()",
    "max-autotune": 'inductor(mode="max-autotune")',
    "reduce-overhead": 'inductor(mode="reduce-overhead")',
    "aoti": "aoti()",
}
FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "bool")
MOST_ELEMENTS = 2**33


class ScaffoldError(ValueError):
    """The command does not describe a model that can be qualified."""


def declaration_source(args: argparse.Namespace) -> str:
    module, _, factory = args.factory.rpartition(":")
    if not module or not all(part.isidentifier() for part in factory.split(".")):
        raise ScaffoldError(f"{args.factory!r} is not MODULE:FACTORY, such as models.unet:build")
    if bool(args.input) == bool(args.inputs):
        raise ScaffoldError(
            "give the inputs either as shapes, such as --input 1x3x224x224, or saved, with --inputs FILE"
        )
    for file in (*args.inputs, *args.package):
        if not Path(file).is_file():
            raise ScaffoldError(f"{file} does not exist")
    variants = {name: RECIPES[name] for name in args.recipe or ([] if args.package else ["inductor"])}
    variants |= {path: f"package({path!r})" for path in args.package}
    recipes = sorted({source.partition("(")[0] for source in variants.values()})
    given = [_argument(text) for text in args.arg]
    positional, named = [value for key, value in given if not key], {key: value for key, value in given if key}
    dtype = f"torch.{args.dtype}" if args.dtype else "None"
    arguments = "".join(f", {each!r}" for each in positional) + (f", **{named!r}" if named else "")
    lines = [
        *(["import torch", ""] if args.dtype or args.input else []),
        f"from torchqual import {', '.join(['Qualification', *recipes])}",
        f"from torchqual.loading import {'load_inputs, ' if args.inputs else ''}load_model",
        "",
        "",
        f"class {_class_name(factory, positional)}(Qualification):",
        f"    variants = {{{', '.join(f'{name!r}: {source}' for name, source in variants.items())}}}",
        *([f"    target = {args.target!r}"] if args.target != "forward" else []),
        "",
        "    def model(self, device):",
        f"        return load_model({args.factory!r}, device, {dtype}{arguments})",
        "",
        "    def inputs(self, device):",
        f"        return [call for file in {args.inputs!r} for call in load_inputs(file, device, {dtype})]"
        if args.inputs
        else f"        return [{_random_call(args.input, args.dtype)} for _ in range(2)]",
    ]
    return "\n".join(lines) + "\n"


def _argument(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    key, value = (key, value) if equals and key.isidentifier() else ("", text)
    try:
        literal = ast.literal_eval(value)
        ast.literal_eval(repr(literal))  # 1e999 has no literal
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return key, value
    return key, literal


def _class_name(factory: str, positional: list[Any]) -> str:
    """After the checkpoint if one is named, else after the factory."""
    source = positional[0].rstrip("/").rpartition("/")[2] if positional and isinstance(positional[0], str) else factory
    name = "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", source))
    return name if name.isidentifier() and not keyword.iskeyword(name) and name != "Qualification" else f"Model{name}"


def _random_call(specs: list[str], default: str | None) -> str:
    tensors = [_random_tensor(spec, default or "float32") for spec in specs]
    names = [name for name, _ in tensors if name]
    if names and (len(names) < len(tensors) or len(set(names)) < len(names)):
        raise ScaffoldError("--input: give every input a name of its own, or none a name")
    if names:
        return f"{{{', '.join(f'{name!r}: {source}' for name, source in tensors)}}}"
    return f"({', '.join(source for _, source in tensors)},)"


def _random_tensor(spec: str, default: str) -> tuple[str | None, str]:
    found = re.fullmatch(r"(?:(\w+)=)?([0-9]+(?:[x×,][0-9]+)*)(?::(\w+))?(?::([0-9]+))?", spec.replace(" ", ""))
    dtype = found and (found[3] or default)
    if not found or dtype not in (*FLOATS, *INTEGERS) or (found[4] and (dtype in FLOATS or not int(found[4]))):
        raise ScaffoldError(
            f"--input {spec!r}: give [NAME=]SHAPE[:DTYPE[:HIGH]], such as 1x3x224x224 or input_ids=1x64:int64:1000; "
            f"DTYPE is one of {', '.join(FLOATS + INTEGERS)}, and HIGH is for integers"
        )
    shape = tuple(map(int, re.split("[x×,]", found[2])))
    if math.prod(shape) > MOST_ELEMENTS:
        raise ScaffoldError(f"--input {spec!r}: more than {MOST_ELEMENTS:,} elements")
    if dtype in FLOATS:
        return found[1], f"torch.randn({shape}).to(device, torch.{dtype})"
    return found[1], f"torch.randint({int(found[4] or 2)}, {shape}).to(device, torch.{dtype})"
