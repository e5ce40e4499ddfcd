"""Having a server answer the prompts, many at a time."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
import openai

from blockdraft.api.loading import Model
from blockdraft.engine.request import Request
from blockdraft.evaluation.endpoint import Endpoint, reason
from blockdraft.training.data.corpus import NO_FEATURES, Example

logger = logging.getLogger(__name__)

_CONCURRENCY = 64
_MOST_REFUSALS = 2 * _CONCURRENCY  # In a row. Fewer are taken to be the prompts' fault.
_REFUSALS = (400, 413, 422, 500)  # The statuses that one prompt can bring about.


def answer_remotely(
    endpoint: Endpoint,
    model: Model,
    requests: Iterable[tuple[int, Request]],
    is_over: Callable[[], bool],
) -> Iterator[Example]:
    """Yield examples without features, in order of completion. A refused prompt has no answer."""
    tokenizer, waiting = model.tokenizer, iter(requests)
    end = sorted(model.eos_tokens)[:1] if tokenizer.eos_token is None else [tokenizer.eos_token]
    replies = queue.SimpleQueue[tuple[int, Request, list[int] | Exception]]()

    def ask(number: int, request: Request) -> None:
        try:
            arguments = endpoint.arguments(model, request)
            choice = endpoint.client.completions.create(**arguments).choices[0]
            written = tokenizer.encode_text(choice.text) + end * (choice.finish_reason == "stop")
            replies.put((number, request, written[: arguments["max_tokens"]]))
        except Exception as error:
            replies.put((number, request, error))

    running = refusals = 0
    has_warned = False
    while not is_over():
        for arguments in islice(waiting, _CONCURRENCY - running):
            # Unlike a pool's threads, daemons do not hold up Ctrl-C while a server stalls.
            threading.Thread(target=ask, args=arguments, daemon=True).start()
            running += 1
        if not running:
            return
        with contextlib.suppress(queue.Empty):
            number, request, reply = replies.get(timeout=1)
            running -= 1
            refusals = refusals + 1 if isinstance(reply, Exception) else 0
            if isinstance(reply, Exception):
                if not _is_refusal(reply) or refusals == _MOST_REFUSALS:
                    with endpoint.explained():
                        raise reply
                if not has_warned:
                    logger.warning("skipping prompts that the server refuses: %s", reason(reply))
                reply, has_warned = [], True
            tokens = np.array([*request.prompt, *reply])
            yield Example(number, len(request.prompt), tokens, NO_FEATURES)


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, openai.APIStatusError) and error.status_code in _REFUSALS
