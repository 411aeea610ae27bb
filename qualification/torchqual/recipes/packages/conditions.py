"""Conditions on a call's sizes, such as `s0 % 2 == 0`. Their text comes from a file, so it is parsed and never run."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Condition = Callable[[Mapping[str, int]], Any]

OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

# By the names that torch prints.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "float": float,
    "max": max,
    "min": min,
    "round": round,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.log2": math.log2,
    "math.sqrt": math.sqrt,
    "math.trunc": math.trunc,
    "torch.sym_float": float,
}


@functools.cache
def parse_condition(text: str, symbols: frozenset[str]) -> Condition:
    """A function of the symbols' values. Raises ValueError if `text` is anything but arithmetic on them."""
    try:
        return _function_of(ast.parse(text, mode="eval").body, symbols)
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"{text[:200]!r} is not an expression") from error


def _function_of(node: ast.expr, symbols: frozenset[str]) -> Condition:
    def applying(function: Callable[..., Any], *operands: ast.expr) -> Condition:
        parts = [_function_of(operand, symbols) for operand in operands]
        return lambda sizes: function(*(part(sizes) for part in parts))

    match node:
        case ast.Constant(int() | float() as value):
            return lambda sizes: value
        case ast.Name(name) if name in symbols:
            return operator.itemgetter(name)
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return applying(OPERATORS[type(sign)], operand)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in OPERATORS:
            return applying(OPERATORS[type(sign)], left, right)
        case ast.Call(function, arguments, []) if ast.unparse(function) in FUNCTIONS:
            return applying(FUNCTIONS[ast.unparse(function)], *arguments)
        case ast.BoolOp(word, operands):
            combine = all if isinstance(word, ast.And) else any
            parts = [_function_of(operand, symbols) for operand in operands]
            return lambda sizes: combine(part(sizes) for part in parts)
        case ast.IfExp(test, body, otherwise):
            holds, first, second = (_function_of(each, symbols) for each in (test, body, otherwise))
            return lambda sizes: first(sizes) if holds(sizes) else second(sizes)
    raise ValueError(f"{ast.unparse(node)!r} is not arithmetic on the sizes of the inputs")
