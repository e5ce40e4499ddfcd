"""The server's limits on memory, request size and waiting time."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    cache_bytes: int  # For what the running jobs hold: keys, values and features.
    prefix_cache_bytes: int = 0
    running: int = 32
    waiting: int = 128
    body_bytes: int = 2 << 20
    nesting: int = 64
    members: int = 50_000  # Objects, arrays and fields in a body.
    default_max_tokens: int = 4096
    stall_seconds: float = 120.0  # For one step of the engine.
    client_seconds: float = 30.0  # Spent waiting for a client to send or to read, for one request.
    drain_seconds: float = 120.0  # For running answers, once the server is told to stop.
