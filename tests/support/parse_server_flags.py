"""Runs command lines through a server's own argument parser. Run it with that server's Python.

It reads the server's kind, the command lines and the names of variables as JSON. It prints each line's
values, and the variables that the server doesn't declare.
"""

import argparse
import json
import sys


def vllm_parts():
    from vllm import envs
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    command = ServeSubcommand()
    serve_parser = command.subparser_init(parser.add_subparsers(dest="subparser"))

    def parse(words):
        values = parser.parse_args(words)
        command.validate(values)
        values.model = values.model_tag  # as `vllm serve` does
        AsyncEngineArgs.from_cli_args(values)
        return values

    return serve_parser, parse, envs


def sglang_parts():
    from sglang_on_cpu import allow_import

    allow_import()
    from sglang.srt.environ import envs
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser, lambda words: parser.parse_args(words[1:]), envs


def main():
    kind, lines, variables = json.load(sys.stdin)
    parser, parse, declared = {"vllm": vllm_parts, "sglang": sglang_parts}[kind]()
    for flag in {word for words in lines for word in words if word.startswith("--")}:
        action = parser._option_string_actions[flag]  # argparse itself would take an abbreviation
        assert "deprecated" not in type(action).__name__.lower() and not getattr(
            action, "deprecated", False
        ), flag
    parsed = [vars(parse(words)) for words in lines]
    print(json.dumps([parsed, [name for name in variables if name not in dir(declared)]], default=str))


if __name__ == "__main__":
    main()
