"""Tool calls, thoughts and structured answers: keeping a model to them, and reading them back."""

from blockdraft.serving.tools.answer import AnswerFormat
from blockdraft.serving.tools.functions import Tools
from blockdraft.serving.tools.parser import Parser, Span

__all__ = ["AnswerFormat", "Parser", "Span", "Tools"]
