"""The chat templates that TRL ships, each over a tokenizer that has its markup."""

import re

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from freewheel.chat.renderer import Renderer

from support.chats import MARKERS, TEMPLATES

FOR_IMAGES = ("idefics", "llava", "smolvlm")
"""These take only lists of parts as content."""
NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.startswith(FOR_IMAGES))
TOKENS = {"bos_token": "<|begin_of_text|>", "eos_token": "<|endoftext|>"}
MARKUP = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<｜\w[^<>｜]*｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>")  # noqa: RUF001
EXPECTED = {
    "hermes": ("qwen2_5", "qwen3", "qwen3_thinking_2507"),
    "xml": ("qwen3_coder", "qwen3_coder_v2", "qwen3_5_nothink", "nemotron_3_nano"),
    "glm": ("glm4moe", "glm4_7", "glm5"),
    "llama": ("llama3_1", "llama3_2"),
    "mistral": ("mistral_medium_3_5",),
    "olmo": ("olmo3_instruct",),
    "lfm": ("lfm2", "lfm2_v2", "lfm2_v3", "lfm2_2_5"),
    "harmony": ("gptoss",),
    "gemma": ("gemma4", "gemma4_v2", "gemma4_v10"),
    "deepseek": ("deepseekv3_v5", "deepseekv3_v6"),
    "deepseek_v3": ("deepseekv3_v2", "deepseekv3_v4"),
    "dsml": ("deepseekv4_1_flash",),
    "built-in": ("smollm2", "llama3", "gemma", "phi3", "mistral"),
    "refused": ("deepseekv3", "olmo3_think", "phi4_mini"),
}


def make(source, options=None, tool_format="auto", tool_use=None, eos=("<|endoftext|>",)):
    """A renderer over bytes, with the template's own markup as special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    markup = {*MARKUP.findall(source + (tool_use or "")), *TOKENS.values(), *eos}
    if "List of tools: " in source:  # LFM2's tokenizers have these, though its first templates don't
        markup |= {"<|tool_call_start|>", "<|tool_call_end|>"}
    tokenizer.add_special_tokens(sorted(markup))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    stops = [tokenizer.token_to_id(marker) for marker in eos]
    variables = TOKENS | (options or {})
    return Renderer(tokenizer, source, variables, stops, tool_format, tool_use=tool_use, name="acme/chat")


def chosen_format(renderer):
    template = renderer.template
    if template.has_unknown_format:
        return "refused"
    return "built-in" if template.uses_built_in_format else template.tool_format
