"""The test file that matches a `torchqual check` command. Users' text enters it only through repr."""

import argparse
import ast
import keyword
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

RECIPES = {
    "inductor": "inductor()",
    "max-autotune": 'inductor(mode="max-autotune")',
    "reduce-overhead": 'inductor(mode="reduce-overhead")',
    "aoti": "aoti({shapes})",
    "onnx": "onnx({shapes})",
}
FLOATS = ("float64", "float32", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "bool")
MOST_ELEMENTS = 2**33


class ScaffoldError(ValueError):
    """The command does not describe a model that can be qualified."""


class Range(NamedTuple):
    """Axes that have the same range have the same size, as a text's ids and its mask do."""

    least: int
    greatest: int

    @property
    def name(self) -> str:
        return f"size_{self.least}_to_{self.greatest}"


class RandomTensor(NamedTuple):
    name: str | None
    source: str
    ranges: dict[int, Range]
    """By axis."""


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
    tensors = _random_tensors(args.input, args.dtype)
    ranges = {size.name: size for tensor in tensors for size in tensor.ranges.values()}
    chosen = args.recipe or ([] if args.package else ["inductor"])
    variants = {name: RECIPES[name].format(shapes="SHAPES" if ranges else "") for name in chosen}
    recipes = {source.partition("(")[0] for source in variants.values()}
    if args.cast:
        if not variants:
            raise ScaffoldError("--cast needs a --recipe, since a package is built already")
        variants = {f"{name}-{args.cast}": f"cast(torch.{args.cast}, {source})" for name, source in variants.items()}
    variants |= {path: f"package({path!r})" for path in args.package}
    wanted = {"cast": args.cast, "package": args.package, "Sweep": ranges}
    recipes |= {name for name, is_used in wanted.items() if is_used}
    given = [_argument(text) for text in args.arg]
    positional, named = [value for key, value in given if not key], {key: value for key, value in given if key}
    dtype = f"torch.{args.dtype}" if args.dtype else "None"
    arguments = "".join(f", {each!r}" for each in positional) + (f", **{named!r}" if named else "")
    lines = [
        *(["import torch", ""] if args.dtype or args.input or args.cast else []),
        f"from torchqual import {', '.join(['Qualification', *sorted(recipes)])}",
        f"from torchqual.loading import {'load_inputs, ' if args.inputs else ''}load_model",
        *(_dynamic_shapes(tensors, ranges.values()) if ranges and {"aoti", "onnx"} & recipes else []),
        "",
        "",
        f"class {_class_name(factory, positional)}(Qualification):",
        f"    variants = {{{', '.join(f'{name!r}: {source}' for name, source in variants.items())}}}",
        *([f"    target = {args.target!r}"] if args.target != "forward" else []),
        *([f"    sweep = {_sweep(tensors, ranges.values())}"] if ranges else []),
        "",
        "    def model(self, device):",
        f"        return load_model({args.factory!r}, device, {dtype}{arguments})",
        "",
        "    def inputs(self, device):",
        f"        return [call for file in {args.inputs!r} for call in load_inputs(file, device, {dtype})]"
        if args.inputs
        else f"        return {_random_calls(tensors, ranges.values())}",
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


def _call(tensors: list[RandomTensor], sources: list[str]) -> str:
    if tensors[0].name:
        return f"{{{', '.join(f'{each.name!r}: {source}' for each, source in zip(tensors, sources, strict=True))}}}"
    return f"({', '.join(sources)},)"


def _random_calls(tensors: list[RandomTensor], ranges: Collection[Range]) -> str:
    call = _call(tensors, [each.source for each in tensors])
    if not ranges:
        return f"[{call} for _ in range(2)]"
    # The first is the one that is exported, where an axis of size 1 could not be dynamic.
    sizes = [
        tuple(max((each.least + each.greatest) // 2, 2) for each in ranges),
        tuple(each.greatest for each in ranges),
    ]
    return f"[{call} for ({', '.join(each.name for each in ranges)},) in {sizes}]"


def _dynamic_shapes(tensors: list[RandomTensor], ranges: Collection[Range]) -> list[str]:
    dims = [
        f"{each.name.upper()} = torch.export.Dim({each.name!r}, min={each.least}, max={each.greatest})"
        for each in ranges
    ]
    axes = [", ".join(f"{axis}: {size.name.upper()}" for axis, size in each.ranges.items()) for each in tensors]
    return ["", *dims, f"SHAPES = {_call(tensors, [f'{{{each}}}' for each in axes])}"]


def _sweep(tensors: list[RandomTensor], ranges: Collection[Range]) -> str:
    axes = {
        each.name or position: {axis: size.name for axis, size in each.ranges.items()}
        for position, each in enumerate(tensors)
        if each.ranges
    }
    return f"Sweep(sizes={ {each.name: tuple(each) for each in ranges}!r}, axes={axes!r})"


def _random_tensors(specs: list[str], default: str | None) -> list[RandomTensor]:
    tensors = [_random_tensor(spec, default or "float32") for spec in specs]
    names = [each.name for each in tensors if each.name]
    if names and (len(names) < len(tensors) or len(set(names)) < len(names)):
        raise ScaffoldError("--input: give every input a name of its own, or none a name")
    return tensors


def _random_tensor(spec: str, default: str) -> RandomTensor:
    size = r"[0-9]+(?:\.\.[0-9]+)?"
    found = re.fullmatch(rf"(?:(\w+)=)?({size}(?:[x×,]{size})*)(?::(\w+))?(?::([0-9]+))?", spec.replace(" ", ""))
    dtype = found and (found[3] or default)
    if not found or dtype not in (*FLOATS, *INTEGERS) or (found[4] and (dtype in FLOATS or not int(found[4]))):
        raise ScaffoldError(
            f"--input {spec!r}: give [NAME=]SHAPE[:DTYPE[:HIGH]], such as 1x3x224x224 or input_ids=1x8..64:int64:1000; "
            f"DTYPE is one of {', '.join(FLOATS + INTEGERS)}, and HIGH is for integers"
        )
    sizes = [tuple(map(int, each.split(".."))) for each in re.split("[x×,]", found[2])]
    ranges = {axis: Range(*each) for axis, each in enumerate(sizes) if len(each) == 2}
    if not all(0 < each.least < each.greatest for each in ranges.values()):
        raise ScaffoldError(f"--input {spec!r}: a range is LEAST..GREATEST, from 1 upwards")
    if math.prod(each[-1] for each in sizes) > MOST_ELEMENTS:
        raise ScaffoldError(f"--input {spec!r}: more than {MOST_ELEMENTS:,} elements")
    axes = [ranges[axis].name if axis in ranges else str(each[0]) for axis, each in enumerate(sizes)]
    shape = f"({', '.join(axes)}{',' if len(axes) == 1 else ''})"
    drawn = f"torch.randn({shape})" if dtype in FLOATS else f"torch.randint({int(found[4] or 2)}, {shape})"
    return RandomTensor(found[1], f"{drawn}.to(device, torch.{dtype})", ranges)
