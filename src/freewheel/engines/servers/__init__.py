"""vLLM and SGLang, reached over HTTP and never patched.

Start with `api.ServerApi`, which `vllm` and `sglang` implement. `engine.ServerEngine` makes any of them an
`Engine`, and `process` launches one.

To add a server, write `NAME.py` here with its `ServerApi` as `API`, and add its name to `ServerKind` in
`config/sections/workers.py`.
"""

from importlib import import_module
from typing import get_args

from freewheel.config.sections.workers import ServerKind
from freewheel.engines.servers.api import ServerApi

SERVER_APIS: dict[str, type[ServerApi]] = {
    kind: import_module(f"{__name__}.{kind}").API for kind in get_args(ServerKind)
}
