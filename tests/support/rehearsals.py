"""Runs `freewheel check --cluster`, and makes sure that it leaves nothing behind."""

import json
import subprocess

from support.runs import COMMAND, Traps, write_recipe
from support.waiting import eventually


class Rehearsal:
    """Its project is an empty folder of its own, so that any file that is left shows."""

    def __init__(self, folder, model):
        self.traps = Traps(folder)
        self.project = folder / "project"
        self.project.mkdir()
        self._model = model

    def run(self, *arguments, environment=None, wrapper=(), **sections):
        """Each link's outcome, by its name. `sections` go into the recipe."""
        defaults = {"model": {"name": str(self._model)}, "tools": {"workers": 1}, "check": {"enabled": False}}
        recipe = write_recipe(self.project, **defaults | sections)
        before = set(self.project.rglob("*"))
        done = subprocess.run(
            [*wrapper, *COMMAND, "check", recipe, "--cluster", "--json", *arguments],
            capture_output=True,
            text=True,
            env=self.traps.environment | (environment or {}),
        )
        print(done.stdout, done.stderr)
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["passed"] else 1)
        assert "never retrieved" not in done.stderr
        assert set(self.project.rglob("*")) == before
        eventually(lambda: not self.traps.processes())
        return {link["link"]: link for link in report["links"]}


def with_status(links, status):
    return [name for name, link in links.items() if link["status"] == status]


def only_failure(links, name):
    """All that is said about it."""
    assert with_status(links, "failed") == [name]
    return f"{links[name]['seen']} {links[name]['mend']}"
