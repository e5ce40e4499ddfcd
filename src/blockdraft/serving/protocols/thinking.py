"""Whether to think, how hard and for how long, in each API's words. Every chat route takes all."""

from typing import Annotated, Literal

from pydantic import Field

from blockdraft.serving.protocols.validation import Fields, agreed

_Budget = Annotated[int, Field(ge=-1)]  # Tokens; -1 for no limit.


class Thinking(Fields):
    """Anthropic's."""

    HARMLESS = frozenset(["display"])
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: _Budget | None = None


class Reasoning(Fields):
    """OpenAI's, with OpenRouter's additions."""

    HARMLESS = frozenset(["summary", "generate_summary", "context"])
    LACKING = dict.fromkeys(["exclude"], (False,))
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: _Budget | None = None


class ThinkingFields(Fields):
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | None = None
    think: bool | str | None = None  # Ollama's: a switch, or an effort.
    enable_thinking: bool | None = None
    reasoning_budget_tokens: _Budget | None = None
    thinking_budget_tokens: _Budget | None = None
    thinking_token_budget: _Budget | None = None

    def _effort(self, fallback: str | None) -> str | None:
        """`fallback` is the effort for the whole answer, where an API has one."""
        think = self.think
        switches = {
            "thinking": self.thinking.type != "disabled" if self.thinking else None,
            "think": think if isinstance(think, bool) else None,
            "enable_thinking": self.enable_thinking,
            "reasoning.enabled": self.reasoning.enabled,
        }
        efforts = {
            "reasoning_effort": self.reasoning_effort,
            "reasoning.effort": self.reasoning.effort,
            "think": think if isinstance(think, str) else None,
        }
        effort = agreed(efforts)
        on = agreed(switches | {"an effort of none": False if effort == "none" else None})
        return "none" if on is False else effort or fallback or ("medium" if on else None)

    def _thinking_budget(self) -> int | None:
        budgets = [
            self.thinking.budget_tokens if self.thinking else None,
            self.reasoning.max_tokens,
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
        ]
        return min((n for n in budgets if n is not None and n >= 0), default=None)
