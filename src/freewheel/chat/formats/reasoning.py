"""How a turn's reasoning is set apart from what the model says and calls."""

from dataclasses import dataclass

from freewheel.common_prefix import unfinished_start


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning between two tags at the start of a turn. The prompt may already hold the opening tag.

    Each method's `is_open` says whether it does.
    """

    opening: str
    closing: str
    vllm_parser: str
    """vLLM's name for its parser of this format, which an export's model card gives."""
    padding: str = ""
    """What a written block has on both sides of the reasoning."""
    gap: str = ""
    """What follows a written block."""
    answer_header: str = ""
    """What a template writes before an answer's text, and a prompt leaves for the model to write."""

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def split(self, text: str, is_open: bool) -> tuple[str | None, str]:
        """A turn's reasoning, which is None if it has no block, and the rest."""
        if not (is_open or text.lstrip().startswith(self.opening)):
            return None, text
        reasoning, _, rest = text.lstrip().removeprefix(self.opening).partition(self.closing)
        return reasoning.strip(), rest

    def answer_start(self, text: str, is_open: bool) -> int:
        """Where what follows a turn's reasoning begins."""
        reasoning, rest = self.split(text, is_open)
        return 0 if reasoning is None else len(text) - len(rest.lstrip())

    def settled(self, text: str, is_open: bool) -> str:
        """The beginning of an unfinished turn that `split` reads alike, whatever follows."""
        stripped = text.lstrip()
        if len(stripped) < len(self.opening) and self.opening.startswith(stripped):
            return ""
        if (is_open or stripped.startswith(self.opening)) and self.closing not in text:
            return text[: unfinished_start(text, self.closing)]
        return text

    def write(self, reasoning: str, text: str, calls: str, is_open: bool) -> str:
        """A turn as the model would write it. `calls` is their markup."""
        if is_open:
            text = text.lstrip().removeprefix(self.opening).lstrip()
        if not reasoning and (self.closing in text or not is_open):
            return text + calls
        opening = "" if is_open else self.opening + self.padding
        return f"{opening}{reasoning}{self.padding}{self.closing}{self.gap}{text}{calls}"


THINK = ReasoningFormat("<think>", "</think>", "deepseek_r1", padding="\n", gap="\n\n")
