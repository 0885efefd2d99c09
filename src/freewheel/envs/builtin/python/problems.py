"""Generated problems that are hard without a computer, and a line or two in Python."""

import math
import random
from collections.abc import Callable
from fractions import Fraction
from functools import cache

COUNT = 1048
Problem = tuple[str, str, object]
"""The question, code that prints its answer, and the answer as worked out here."""


@cache
def problems() -> list[dict[str, str]]:
    rng = random.Random(0)
    rows: dict[str, dict[str, str]] = {}
    while len(rows) < COUNT:
        question, code, answer = KINDS[len(rows) % len(KINDS)](rng)
        rows[question] = {"question": question, "answer": str(answer), "code": code}
    return list(rows.values())


def _remainder(rng: random.Random) -> Problem:
    base = rng.randint(3, 99)
    power = rng.randint(20, 99)
    divisor = rng.randint(101, 997)
    question = f"What is the remainder when {base} to the power {power} is divided by {divisor}?"
    return question, f"print({base} ** {power} % {divisor})", pow(base, power, divisor)


def _squares(rng: random.Random) -> Problem:
    low = rng.randint(2, 60)
    high = rng.randint(70, 400)
    total = (high * (high + 1) * (2 * high + 1) - (low - 1) * low * (2 * low - 1)) // 6
    question = f"What is the sum of the squares of the integers from {low} to {high}?"
    return question, f"print(sum(n * n for n in range({low}, {high} + 1)))", total


def _product(rng: random.Random) -> Problem:
    left = rng.randint(1000, 9999)
    right = rng.randint(100, 999)
    less = rng.randint(100, 9999)
    return (
        f"What is {left} times {right}, minus {less}?",
        f"print({left} * {right} - {less})",
        left * right - less,
    )


def _choices(rng: random.Random) -> Problem:
    total = rng.randint(15, 90)
    chosen = rng.randint(3, 9)
    question = f"In how many ways can {chosen} books be chosen from {total}?"
    return question, f"import math\nprint(math.comb({total}, {chosen}))", math.comb(total, chosen)


def _multiple(rng: random.Random) -> Problem:
    left = rng.randint(100, 999)
    right = rng.randint(100, 999)
    question = f"What is the least common multiple of {left} and {right}?"
    return question, f"import math\nprint(math.lcm({left}, {right}))", math.lcm(left, right)


def _fractions(rng: random.Random) -> Problem:
    a, b, c, d = (rng.randint(2, 99) for _ in range(4))
    # It asks for the numerator, since a grader of values would pay a decimal that skips the work.
    question = f"What is the numerator of {a}/{b} + {c}/{d} in lowest terms?"
    code = f"from fractions import Fraction\nprint((Fraction({a}, {b}) + Fraction({c}, {d})).numerator)"
    return question, code, (Fraction(a, b) + Fraction(c, d)).numerator


KINDS: list[Callable[[random.Random], Problem]] = [
    _remainder,
    _squares,
    _product,
    _choices,
    _multiple,
    _fractions,
]
