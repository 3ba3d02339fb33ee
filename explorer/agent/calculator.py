"""Arithmetic on model-generated text, without `eval` and with bounded run time."""

import ast
import math
import operator

from simpleeval import InvalidExpression, SimpleEval

MAX_LENGTH = 500
MAX_DIGITS = 1000

_OPERATOR_SYMBOLS = str.maketrans({"×": "*", "÷": "/", "−": "-", "^": "**"})


def _compute_power(base: float, exponent: float) -> float:
    if abs(base) > 1 and exponent * math.log10(abs(base)) > MAX_DIGITS:
        raise OverflowError
    return base**exponent


_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _compute_power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def evaluate_expression(expression: str) -> str:
    """Return the value of `expression`, or an error message for the model."""
    if len(expression) > MAX_LENGTH:
        return "error: the expression is too long"
    text = expression.translate(_OPERATOR_SYMBOLS).strip()
    try:
        tree = ast.parse(text, mode="eval").body
        if not all(map(_is_arithmetic, ast.walk(tree))):
            raise ValueError
        value = SimpleEval(operators=_OPERATORS).eval(text, previously_parsed=tree)
        if isinstance(value, complex):
            return "error: the result is not a real number"
        if not abs(value) < 10**MAX_DIGITS:
            raise OverflowError
    except ZeroDivisionError:
        return "error: division by zero"
    except OverflowError:
        return "error: the result is too large"
    except (InvalidExpression, SyntaxError, TypeError, ValueError, RecursionError):
        return "error: not an arithmetic expression"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) in (int, float)
    return isinstance(node, ast.BinOp | ast.UnaryOp) or type(node) in _OPERATORS
