"""Arithmetic questions that a small pretrained model can only answer by calling a tool."""

import ast
import operator
import random
import re
from collections.abc import Callable, Generator, Iterator
from fractions import Fraction
from itertools import cycle, islice
from typing import Any

from pydantic import BaseModel, ConfigDict

from freewheel.envs.builtin.question import final_answer
from freewheel.envs.builtin.worked_example import worked_example
from freewheel.envs.env import Env, ToolError, tool
from freewheel.records import Episode, Message, Task

# With no powers or exponents, the length also bounds every intermediate value and the depth of nesting.
MAX_EXPRESSION_LENGTH = 200
MAX_MAGNITUDE = 10**30
ARITHMETIC_CHARACTERS = re.compile(r"[0-9.+\-*/() ]+")
SYNTAX_ADVICE = "use only numbers, + - * / and brackets"
OPERATIONS: dict[type[ast.operator], Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}

# Wording matters to a 135M model: with this prompt it solves some phrasings and seldom others, which leaves
# RL something to learn. Measure again after changing the prompt, the example or the phrasings.
SYSTEM_PROMPT = (
    "You are a helpful assistant with a calculator. Call it with <tool_call></tool_call>; "
    "the result comes back in <tool_response></tool_response>."
)
EXAMPLE_QUESTION = "What is 1250 minus 347?"
EXAMPLE_EXPRESSION = "1250 - 347"
PHRASINGS = (
    ("+", "What is {a} + {b}?"),
    ("+", "What is {a} plus {b}?"),
    ("+", "What is the total of {a} and {b}?"),
    ("-", "What is {a} - {b}?"),
    ("-", "What is the difference between {a} and {b}?"),
    ("-", "Subtract {b} from {a}."),
    ("*", "What is {a} * {b}?"),
    ("*", "What is {a} times {b}?"),
    ("*", "Multiply {a} by {b}."),
)
SPLIT_SIZES = {"val": 200, "train": 4000}


class CalculatorOptions(BaseModel):
    """A source's `options`."""

    model_config = ConfigDict(extra="forbid")

    seed: int = 0
    """Chooses the questions of both splits."""


class Calculator(Env):
    """Rewards the bare number, exactly as the worked example gives it."""

    @classmethod
    def tasks(cls, split: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        seed = CalculatorOptions.model_validate(options).seed
        if split not in SPLIT_SIZES:
            raise ValueError(f"the calculator has the splits 'train' and 'val', not {split!r}")
        rows = _distinct_rows(random.Random(seed))
        splits = {name: list(islice(rows, size)) for name, size in SPLIT_SIZES.items()}
        return splits[split]

    async def reset(self, task: Task) -> list[Message]:
        result = evaluate(EXAMPLE_EXPRESSION)
        return [
            {"role": "system", "content": SYSTEM_PROMPT},
            *worked_example(
                EXAMPLE_QUESTION, [("calculator", {"expression": EXAMPLE_EXPRESSION}, result)], result
            ),
            {"role": "user", "content": task["question"]},
        ]

    @tool(idempotent=True)
    async def calculator(self, expression: str) -> str:
        """Work out an arithmetic expression.

        Args:
            expression: Numbers, + - * / and brackets.
        """
        return evaluate(expression)

    async def reward(self, episode: Episode) -> float:
        return float(final_answer(episode).strip() == str(episode.task["answer"]))

    def demonstrate(self, task: Task) -> Generator[dict[str, Any] | str, str, None]:
        result = yield {"name": "calculator", "arguments": {"expression": task["expression"]}}
        yield result


def _distinct_rows(rng: random.Random) -> Iterator[dict[str, Any]]:
    """Questions without end, taking the phrasings in turn. No pair of operands comes twice."""
    phrasings = cycle(PHRASINGS)
    seen: set[tuple[int, int]] = set()
    while True:
        # The larger comes first, so that no answer is negative and a difference has one meaning.
        b, a = sorted((rng.randint(100, 9999), rng.randint(12, 999)))
        if (a, b) in seen:
            continue
        seen.add((a, b))
        symbol, phrasing = next(phrasings)
        expression = f"{a} {symbol} {b}"
        yield {
            "question": phrasing.format(a=a, b=b),
            "expression": expression,
            "answer": evaluate(expression),
        }


def evaluate(expression: str) -> str:
    """Work out an expression exactly, as an integer or a fraction. It is parsed, never executed."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ToolError(f"the expression is longer than {MAX_EXPRESSION_LENGTH} characters")
    source = expression.strip()
    if not ARITHMETIC_CHARACTERS.fullmatch(source):
        raise ToolError(SYNTAX_ADVICE)
    try:
        value = _value_of(ast.parse(source, mode="eval").body, source)
    except SyntaxError:
        raise ToolError(SYNTAX_ADVICE) from None
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    if max(abs(value.numerator), value.denominator) > MAX_MAGNITUDE:
        raise ToolError("the result has too many digits")
    return str(value)


def _value_of(node: ast.expr, source: str) -> Fraction:
    match node:
        case ast.Constant(value=int() | float()):
            # From the digits as written, since Python has already rounded a float.
            return Fraction(source[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(op=ast.USub()):
            return -_value_of(node.operand, source)
        case ast.UnaryOp(op=ast.UAdd()):
            return _value_of(node.operand, source)
        case ast.BinOp() if type(node.op) in OPERATIONS:
            return OPERATIONS[type(node.op)](_value_of(node.left, source), _value_of(node.right, source))
    raise ToolError(SYNTAX_ADVICE)
