"""GLM-4.5 and later."""

import re

from freewheel.chat.formats.hermes import CALL_CLOSE
from freewheel.chat.formats.tagged import VALUE, TaggedFormat


class Glm(TaggedFormat):
    """The tool's bare name, and then each key and each value between tags."""

    example = "NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
    vllm_parser = "glm47"
    name_pattern = re.compile(r"\s*([\w.-]+)")
    argument_pattern = re.compile(
        rf"\s*<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>{VALUE}</arg_value>(?=\s*(?:<arg_key>|</tool_call>))",
        re.DOTALL,
    )
    final_tags = (CALL_CLOSE,)


FORMAT = Glm()
