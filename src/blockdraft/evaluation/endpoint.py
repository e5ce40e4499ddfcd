"""Another engine's OpenAI-compatible server, which the user has named."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import openai

from blockdraft.api.loading import Model
from blockdraft.engine.request import Request
from blockdraft.errors import BlockdraftError, first_line

logger = logging.getLogger(__name__)

_RETRIES = 5
_TIMEOUT_SECONDS = 600
# A server fills in what a request leaves out, from its own defaults or the model's.
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,  # vLLM's and SGLang's name,
    "repeat_penalty": 1,  # and llama-server's.
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
}


class Endpoint:
    """`client` retries with back-off. Its key is BLOCKDRAFT_API_KEY, never OpenAI's own."""

    def __init__(self, url: str, model: str) -> None:
        if not _is_address(url):
            raise BlockdraftError(f"{url!r} is not a URL; give one like http://localhost:8000/v1")
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        with self.explained():
            self.client = openai.OpenAI(
                base_url=self.url,
                api_key=os.environ.get("BLOCKDRAFT_API_KEY") or "none",
                max_retries=_RETRIES,
                timeout=_TIMEOUT_SECONDS,
            )
            served = [entry.id for entry in self.client.with_options(max_retries=1).models.list()]
        if model not in served and len(served) != 1:
            raise BlockdraftError(f"{self.url} does not serve {model}; serve it under that name")
        self.model = model if model in served else served[0]
        if self.model != model:
            logger.warning("%s serves %s, which is assumed to be %s", self.url, self.model, model)

    def arguments(self, model: Model, request: Request) -> dict[str, Any]:
        """For a completion. The prompt goes as templated text, so reasoning comes back whole."""
        prompt, sampling = list(request.prompt), request.sampling
        added_by_server = model.tokenizer.encode_text("", add_special_tokens=True)
        skipped = len(added_by_server) * (prompt[: len(added_by_server)] == added_by_server)
        special = sorted(model.tokenizer.control_tokens - model.eos_tokens)
        return {
            "model": self.model,
            "prompt": model.tokenizer.decode(prompt[skipped:]),
            "max_tokens": min(request.max_tokens, model.target.max_positions - len(prompt)),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed,
            "extra_body": {
                "top_k": sampling.top_k or -1,
                "min_p": sampling.min_p,
                "preserved_tokens": [
                    model.tokenizer.decode([x]) for x in special
                ],  # llama-server's.
                **_NEUTRAL,
            },
        }

    @contextmanager
    def explained(self) -> Iterator[None]:
        """The client does not validate replies, so a malformed one fails where it is read."""
        try:
            yield
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise BlockdraftError(
                f"{self.url} failed ({reason(error)}); check the server and BLOCKDRAFT_API_KEY"
            ) from error


def reason(error: Exception) -> str:
    """In the server's own words, which the client may leave out of its message."""
    if isinstance(error, openai.APIStatusError):
        return " ".join(f"status {error.status_code} {error.response.text[:200]}".split())
    return first_line(error)


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_whole = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and is_whole and url.isprintable()
