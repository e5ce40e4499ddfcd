"""Tool calls, reasoning and structured answers: constraining the model, and parsing its output."""

from blockdraft.serving.tools.answer import AnswerFormat
from blockdraft.serving.tools.functions import Tools
from blockdraft.serving.tools.parser import Parser, Span

__all__ = ["AnswerFormat", "Parser", "Span", "Tools"]
