"""The one exception that blockdraft raises for a fault that its user can mend."""

import importlib.util
import sys

_EXTRAS = {
    "torch": ("torch", "transformers"),
    "train": ("torch", "transformers", "accelerate", "threadpoolctl", "matplotlib"),
    "serve": ("fastapi", "uvicorn", "llguidance", "prometheus_client"),
    "data": ("pyarrow", "datasets"),
}


class BlockdraftError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy."""

    def __init__(self, message: object) -> None:
        super().__init__(" ".join(str(message).splitlines()))  # It may quote a file or a library.


class ContextLengthError(BlockdraftError):
    """A prompt leaves no room for an answer. `tokens` is None if it was too long to count."""

    def __init__(self, tokens: int | None, limit: int) -> None:
        super().__init__(
            f"the prompt has {tokens or f'over {limit}'} tokens, which leaves no room in the "
            f"model's context of {limit}; shorten it"
        )
        self.tokens, self.limit = tokens, limit


class NoSuchGguf(BlockdraftError):
    """A folder or a repository has no GGUF file of the wanted kind."""


class Unsupported(BlockdraftError):
    """A well-formed model has a feature that only PyTorch can run."""

    def __init__(self, feature: str) -> None:
        self.feature = feature
        self.obstacle = f"{feature} does not run on the native back end"
        super().__init__(f"{self.obstacle}; use a checkpoint without that")


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def require_extra(extra: str, subject: str, *modules: str) -> None:
    """Check for these modules, or all those of an optional part of the installation."""
    for module in modules or _EXTRAS[extra]:
        if importlib.util.find_spec(module) is None:
            from importlib.metadata import version

            # For this version pip takes the installed copy, so it compiles nothing.
            package = f"blockdraft[{extra}]=={version('blockdraft')}"
            command = f'{sys.executable} -m pip install "{package}"'
            raise BlockdraftError(f"{subject} needs the package {module}; run `{command}`")
