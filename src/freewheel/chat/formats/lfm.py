"""LFM2.5."""

from freewheel.chat.formats.pythonic import PythonicFormat


class Lfm(PythonicFormat):
    """A Python list of calls."""

    example = "<|tool_call_start|>[NAME(KEY=VALUE)]<|tool_call_end|>"
    vllm_parser = "lfm2"
    opening = "<|tool_call_start|>"
    closing = "<|tool_call_end|>"
    left_bracket = "["
    right_bracket = "]"


FORMAT = Lfm()
