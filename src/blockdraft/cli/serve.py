"""`blockdraft serve`"""

import socket
from ipaddress import ip_address
from typing import Annotated

from typer import Option

from blockdraft.api.scheduler import default_memory
from blockdraft.cli.flags import ModelFlags, grouped
from blockdraft.cli.terminal import note
from blockdraft.errors import BlockdraftError, require_extra
from blockdraft.serving.limits import Limits

_PREFIX_TOKENS = 40_000  # An agent's conversation, with the drafter's features.
_PREFIX_TEXTS = 4  # Or so many shorter ones, each with its own windows and states.


@grouped
def serve(
    source: ModelFlags,
    host: Annotated[str, Option(help="0.0.0.0 opens the server to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="BLOCKDRAFT_API_KEY", help="Require this API key.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(
            metavar="URL", help="Allow browser requests from this site; may be given several times."
        ),
    ] = None,
    max_running: Annotated[
        int, Option(min=1, help="The most answers generated at once.")
    ] = Limits.running,
    max_waiting: Annotated[
        int, Option(min=0, help="The most answers waiting in the queue.")
    ] = Limits.waiting,
    cache_mb: Annotated[
        int | None,
        Option(min=1, help="Memory for running answers; by default a third of what is free."),
    ] = None,
    prefix_cache_mb: Annotated[
        int | None,
        Option(
            min=0,
            help="Memory for reusing earlier prompts; by default up to a quarter of what is free.",
        ),
    ] = None,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs.

    Open the server's address in a browser to try it.
    """
    require_extra("serve", "serving")
    from blockdraft.serving.access import Access, checked_origin
    from blockdraft.serving.app import create_app
    from blockdraft.serving.connection import http_server

    if api_key == "":
        raise BlockdraftError("--api-key is empty; give a key, or drop the option")
    origins = [checked_origin(origin) for origin in allow_origin or ()]
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise BlockdraftError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    model = source.load()
    proposer = source.proposer(model)
    target, free = model.target, model.target.available_memory()
    cache_bytes = cache_mb << 20 if cache_mb else default_memory(target)
    prefix_tokens = min(_PREFIX_TOKENS, max(2 * target.max_positions, _PREFIX_TOKENS // 4))
    prefix_bytes = min(
        _PREFIX_TEXTS * target.cache_bytes(prefix_tokens // _PREFIX_TEXTS), free // 4
    )
    if prefix_cache_mb is not None:
        prefix_bytes = prefix_cache_mb << 20
    limits = Limits(cache_bytes, prefix_bytes, max_running, max_waiting)
    bound, port, *_ = listener.getsockname()
    access = Access(api_key, origins, host.lower() if ip_address(bound).is_loopback else None)
    app = create_app(model, proposer, limits, access)
    address = f"[{host}]" if ":" in host else host
    note(f"serving {source.model} at http://{address}:{port}")
    http_server(app, limits).run([listener])
