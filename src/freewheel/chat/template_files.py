"""Reads a model folder's chat templates, from any of the places where transformers keeps them."""

from pathlib import Path
from typing import Any

TEMPLATE_FILE = "chat_template.jinja"
TOOL_USE_FILE = "additional_chat_templates/tool_use.jinja"


def read_templates(folder: Path, tokenizer_config: dict[str, Any]) -> tuple[str, str | None]:
    """The default one, and the one named `tool_use` if there is one."""
    files = {"default": folder / TEMPLATE_FILE, "tool_use": folder / TOOL_USE_FILE}
    named = {name: file.read_text(encoding="utf-8") for name, file in files.items() if file.is_file()}
    if not named:
        inline = tokenizer_config.get("chat_template") or ""
        if isinstance(inline, list):
            named = {entry["name"]: entry["template"] for entry in inline}
        elif isinstance(inline, dict):
            named = inline
        else:
            named = {"default": inline}
    if not named.get("default"):
        raise ValueError(f"it has no chat template; use an instruct model, or add a {TEMPLATE_FILE}")
    return named["default"], named.get("tool_use")
