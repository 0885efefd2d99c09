"""DeepSeek-V3-0324 and R1-0528."""

import re

from freewheel.chat.formats.deepseek import (
    ARGUMENTS_AS_TEXT,
    CALL_CLOSE,
    CALL_OPEN,
    CALLS_CLOSE,
    CALLS_OPEN,
    SEPARATOR,
    Deepseek,
)
from freewheel.chat.formats.rewriting import list_tools


class DeepseekV3(Deepseek):
    """The name follows the separator, and the JSON is in a Markdown fence."""

    example = (
        f"{CALLS_OPEN}{CALL_OPEN}function{SEPARATOR}NAME\n```json\n{{...}}\n```{CALL_CLOSE}{CALLS_CLOSE}"
    )
    vllm_parser = "deepseek_v3"
    steps = ARGUMENTS_AS_TEXT + list_tools(example)
    head = re.compile(rf"\s*{CALL_OPEN}\s*function\s*{SEPARATOR}\s*([\w.-]+)\s*```json")
    final_tags = ("```", CALL_CLOSE)


FORMAT = DeepseekV3()
