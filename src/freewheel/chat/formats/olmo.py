"""OLMo 3."""

from freewheel.chat.formats.pythonic import PythonicFormat


class Olmo(PythonicFormat):
    """Python calls, one to a line."""

    example = "<function_calls>NAME(KEY=VALUE)</function_calls>"
    vllm_parser = "olmo3"
    opening = "<function_calls>"
    closing = "</function_calls>"


FORMAT = Olmo()
