"""Compares expressions with math-verify: each line of input gets "started", and then 0 or 1.

It is run by its path, and imports nothing of Freewheel's. It ends when its input does.
"""

import importlib
import json
import logging
import os
import resource
import signal
import sys
from typing import Any

MEMORY_BYTES = 4 * 2**30
# math-verify calls two values equal when their difference is under ten to the minus this.
PRECISION = 400
ROUNDED_DECIMALS = 6
SMALLEST_ROUNDED = 0.01


class Comparer:
    """math-verify, set up so that small numbers and trailing letters are not rounded or dropped."""

    def __init__(self) -> None:
        self._verifier: Any = importlib.import_module("math_verify")
        self._sympy: Any = importlib.import_module("sympy")
        # Its own handling of units would drop the m of 2m, and the million of 5 million.
        normalization = importlib.import_module("latex2sympy2_extended").NormalizationConfig(
            units=False, malformed_operators=True, nits=True
        )
        self._config = self._verifier.LatexExtractionConfig(
            boxed_match_priority=0, normalization_config=normalization
        )

    def same(self, given_text: str, wanted_text: str, error: str) -> bool:
        """Where both are numbers, they may differ by `error`."""
        given = self._parse(given_text)
        wanted = self._parse(wanted_text)
        if given is None or wanted is None:
            return False
        if all(
            isinstance(expression, self._sympy.Expr) and expression.is_number
            for expression in (given, wanted)
        ):
            gap = abs((given - wanted).evalf(50, maxn=PRECISION))
            size = max(abs(given.evalf(50)), abs(wanted.evalf(50)))
            if gap.is_finite and self._sympy.Rational(error):
                return bool(gap <= self._sympy.Rational(error))
            # Unlike math-verify's tolerance, this is relative, and so holds at every magnitude.
            if gap.is_finite and given.doit() != 0 and wanted.doit() != 0 and gap > size / 10**40 > 0:
                return given.equals(wanted) is True
        same = self._verifier.verify(
            wanted,
            given,
            float_rounding=ROUNDED_DECIMALS,
            numeric_precision=PRECISION,
            allow_set_relation_comp=True,
            timeout_seconds=None,
        )
        return bool(same)

    def _parse(self, text: str) -> Any:
        """Decimals become fractions, but for those like 0.333333, which math-verify may round."""
        found = self._verifier.parse(
            f"\\boxed{{{text}}}", [self._config], "no_fallback", "first_match", parsing_timeout=None
        )
        if not found:
            return None
        exact = {}
        for decimal in found[0].atoms(self._sympy.Float):
            value = self._sympy.Rational(str(decimal))
            if abs(value) < SMALLEST_ROUNDED or (value * 10 ** (ROUNDED_DECIMALS - 1)).is_integer:
                exact[decimal] = value
        return found[0].xreplace(exact)


def serve(comparer: Comparer, seconds: float) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))
    for line in sys.stdin:
        print("started", flush=True)
        # This signal ends the process even inside one huge multiplication. It counts CPU time, so a busy
        # machine changes no score.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        same = comparer.same(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(int(same), flush=True)


def main() -> None:
    if os.fork():  # leaves the caller, which may be any program, no child to wait for
        os._exit(0)
    logging.disable()
    comparer = Comparer()
    comparer.same(r"\frac{\sqrt{2}x^2+1}{3}", r"(2\pi, \sin y)", "0")  # the parser is slow at first
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    print("ready", flush=True)
    while os.fork():
        if os.wait()[1] == 0:
            return
        print(0, flush=True)  # sympy could not work the answer out within the limits
    serve(comparer, float(sys.argv[1]))


if __name__ == "__main__":
    main()
