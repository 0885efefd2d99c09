"""SGLang's released source, named by $FREEWHEEL_SGLANG_SOURCE, to check our flags and requests against.

Its modules need a GPU to import, so their declarations are read instead.
"""

import ast
import sys
import types
import typing
from functools import cache

import msgspec
import torch


@cache
def declarations(file):
    return {node.name: node for node in ast.parse(file.read_text()).body if hasattr(node, "name")}


def fields(node):
    return {statement.target.id: statement for statement in node.body if isinstance(statement, ast.AnnAssign)}


class Source:
    """Checks what the stand-in is sent against what the real SGLang declares."""

    def __init__(self, folder):
        self._srt = folder / "sglang" / "srt"
        self._contract = types.ModuleType("api_types")
        sys.modules["api_types"] = self._contract
        exec((folder / "sglang/api/v1/api_types.py").read_text(), vars(self._contract))
        self._routes = {
            decorator.args[0].value: function
            for function in declarations(self._srt / "entrypoints/http_server.py").values()
            for decorator in function.decorator_list
            if ast.unparse(decorator).startswith("app.") and isinstance(decorator.args[0], ast.Constant)
        }

    def check_flags(self, flags):
        known = {
            f"--{name.replace('_', '-')}": ast.unparse(field)
            for file in (self._srt / "arg_groups/fields").glob("*.py")
            for node in declarations(file).values()
            for name, field in fields(node).items()
        }
        for flag in flags:
            assert flag in known and "no_cli=True" not in known[flag], f"SGLang has no flag {flag}"

    def check_request(self, method, path, query, body):
        function = self._routes[path]
        assert method.lower() in " ".join(map(ast.unparse, function.decorator_list)).lower()
        parameters = {argument.arg: ast.unparse(argument.annotation) for argument in function.args.args}
        assert query.keys() <= parameters.keys()
        if "obj" not in parameters:
            assert body is None
            return
        name = parameters["obj"].removeprefix("Annotated[").partition(",")[0]
        declared = self._fields(name)
        assert body.keys() <= declared.keys(), f"{name} has no {body.keys() - declared.keys()}"
        assert {key for key, field in declared.items() if field.value is None} <= body.keys()
        if path == "/generate":
            self._contract.GenerateRequest.from_json_value(body)
            sampling = fields(declarations(self._srt / "sampling/sampling_params.py")["SamplingParams"])
            declared = sampling
            body = body["sampling_params"]
        for key, value in body.items():
            msgspec.convert(value, eval(ast.unparse(declared[key].annotation), vars(typing).copy()))

    def group_maker(self):
        """Its own function for joining a trainer's broadcast."""
        node = declarations(self._srt / "utils/process_group.py")["init_custom_process_group"]
        names = {"torch_release": (2, 13), "dist": torch.distributed}
        exec(ast.unparse(node), names)
        return names[node.name]

    def _fields(self, name):
        node = declarations(self._srt / "managers/io_struct.py")[name]
        inherited = self._fields("BaseReq") if "BaseReq" in map(ast.unparse, node.bases) else {}
        return inherited | fields(node)
