"""Short conversations that are rendered to find out what a chat template does.

Each text that is searched for ends in `MARK`, so that it can't be one of the template's own words.
"""

from freewheel.records import Message

MARK = "7f3a"
QUESTION_TEXT = f"question{MARK}"
ANSWER_TEXT = f"answer{MARK}"
REASONING_TEXT = f"reasoning{MARK}"
SYSTEM_TEXT = f"system{MARK}"
RESULT_TEXT = f"result{MARK}"
TOOL_DESCRIPTION = f"tool{MARK}"
ARGUMENT_NAME = f"argument{MARK}"
DEFINITION_DESCRIPTION = f"definition{MARK}"

SYSTEM: Message = {"role": "system", "content": SYSTEM_TEXT}
USER: Message = {"role": "user", "content": QUESTION_TEXT}
ANSWER: Message = {"role": "assistant", "content": ANSWER_TEXT}
CALL = {"name": "probe", "arguments": {ARGUMENT_NAME: 1}}
CALLS = [{"id": f"probe{MARK}", "type": "function", "function": CALL}]
CALLING_TURN: Message = {"role": "assistant", "content": "", "tool_calls": CALLS}
RESULT: Message = {"role": "tool", "tool_call_id": f"probe{MARK}", "content": RESULT_TEXT}
ESCAPABLE_RESULT: Message = {
    "role": "tool",
    "tool_call_id": f"id{MARK}",
    "content": f' Result{MARK} "é" <&>\\\n',
}
"""A template that trims, quotes or escapes a result changes this one."""
SCHEMA = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": TOOL_DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {ARGUMENT_NAME: {"$ref": "#/$defs/Number"}},
            "$defs": {"Number": {"type": "integer", "description": DEFINITION_DESCRIPTION}},
        },
    },
}
