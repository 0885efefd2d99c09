"""Finds the attributes that `reward` reads and an episode changes. A stored episode doesn't hold them."""

import ast
from collections.abc import Iterable, Iterator

RESTORED = {"info", "options", "shared"}
MUTATORS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"}
Method = ast.FunctionDef | ast.AsyncFunctionDef


def state_read_by_reward(env: type, sources: Iterable[bytes]) -> list[str]:
    methods = _methods(env, sources)
    scoring = _reached_from("reward", methods)
    scoring_nodes = [node for name in scoring for node in ast.walk(methods[name])]
    others = methods.keys() - scoring - _reached_from("__init__", methods) - {"close"}
    changed = {_changed(node) for name in others for node in ast.walk(methods[name])}
    read = {_attribute(node) for node in scoring_nodes} - {_changed(node) for node in scoring_nodes}
    return sorted((read & changed) - RESTORED - {""})


def _methods(env: type, sources: Iterable[bytes]) -> dict[str, Method]:
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
    # Freewheel's own environments are written to be scored again.
    names = [base.__name__ for base in reversed(env.__mro__) if not base.__module__.startswith("freewheel.")]
    bodies = [classes[name].body for name in names if name in classes]
    return {member.name: member for body in bodies for member in body if isinstance(member, Method)}


def _reached_from(start: str, methods: dict[str, Method]) -> set[str]:
    def reach(name: str, seen: set[str]) -> Iterator[str]:
        if name in methods and name not in seen:
            seen.add(name)
            yield name
            for node in ast.walk(methods[name]):
                yield from reach(_attribute(node), seen)

    return set(reach(start, set()))


def _attribute(node: ast.AST) -> str:
    """`x` for `self.x`, `self.x.y` or `self.x[0]`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
            return node.attr
        node = node.value
    return ""


def _changed(node: ast.AST) -> str:
    """The attribute of `self` that this node assigns to or mutates, or ""."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return _attribute(node)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
        return _attribute(node.func.value)
    return ""
