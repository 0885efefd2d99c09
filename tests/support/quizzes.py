"""Evaluations of a mock server's model, run through the command line in this process."""

import json

from typer.testing import CliRunner

from freewheel.cli.app import app

from support.runs import write_recipe
from support.servers import says, serving

QUIZ = """
import freewheel as fw


class Quiz(fw.Env):
    @classmethod
    def tasks(cls, split, options):
        return [{"id": f"q{n}", "number": n, "kind": "odd" if n % 2 else "even"} for n in range(8)]

    def reset(self, task):
        return str(task["number"])

    def reward(self, episode):
        if episode.final_text == "crash":
            raise ValueError("the answer can't be parsed")
        return float(episode.final_text == "yes")
"""


def command(*arguments):
    """Raises what `main` would turn into an exit status."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def write_quiz(folder, **sections):
    (folder / "quiz.py").write_text(QUIZ)
    settings = {"eval": [{}], "tools": {"workers": 0}} | sections
    return write_recipe(folder, source={"env": "quiz.py:Quiz"}, **settings)


def quiz_server(answer, owner="someone"):
    """`answer(number)` gives the reply's text, or a whole response."""

    def respond(body):
        reply = answer(int(body["messages"][0]["content"]))
        return says(reply) if isinstance(reply, str) else reply

    return serving(respond, {"data": [{"id": "big", "owned_by": owner}]})


def evaluate_quiz(recipe, out, answer, *arguments, owner="someone"):
    with quiz_server(answer, owner) as server:
        result = command("eval", recipe, "--url", server.url, "--out", out, "--json", *arguments)
    return json.loads(result.stdout)


def knows(*numbers):
    return lambda number: "yes" if number in numbers else "no"
