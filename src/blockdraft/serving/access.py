"""Who may use the server: clients with the key, and pages from origins that it trusts.

Without a key, anything that reaches the port is served, and a browser reaches it on behalf of any
page. Such a request shows by its Origin, or by its Host if the page's own name was pointed here.
"""

import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from blockdraft.errors import BlockdraftError
from blockdraft.serving.errors import ApiError

_LOOPBACK = r"(?:(?:[a-z0-9-]+\.)*localhost\.?|127(?:\.\d{1,3}){3}|\[::1\])(?::\d+)?"
LOOPBACK_ORIGIN = rf"https?://{_LOOPBACK}"
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")  # No site can own these.
_OPEN_PATHS = ("/", "/health", "/openapi.json")


def checked_origin(text: str) -> str:
    """An origin as browsers write it."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+", origin):
        raise BlockdraftError(
            f"--allow-origin is {text!r}; give a scheme and a host, such as https://example.com"
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Sequence[str] = ()  # In addition to loopback ones; "*" for all.
    # The name of the loopback address that it listens on. None if open to the network.
    local_name: str | None = "localhost"

    def check(self, path: str, headers: Headers) -> None:
        if self.api_key is not None:
            if path not in _OPEN_PATHS:
                _authenticate(headers, self.api_key)
        elif "*" not in self.origins:
            host = headers.get("host", "localhost").lower()
            self._check_host(host)
            self._check_origin(headers.get("origin"), host)

    def _check_host(self, host: str) -> None:
        names = [self.local_name, *_CONTAINER_HOSTS, *(urlsplit(x).hostname for x in self.origins)]
        known = re.fullmatch(_LOOPBACK, host) or re.sub(r":\d+$", "", host) in names
        if self.local_name and not known:
            raise _forbidden("Host")

    def _check_origin(self, origin: str | None, host: str) -> None:
        trusted = (None, f"http://{host}", f"https://{host}", *self.origins)
        if origin not in trusted and not re.fullmatch(LOOPBACK_ORIGIN, origin or ""):
            raise _forbidden("Origin")


def _forbidden(header: str) -> ApiError:
    remedy = "start the server with --allow-origin for that site, or with --api-key"
    return ApiError(403, f"the request's {header} is not this machine; {remedy}")


def _authenticate(headers: Headers, key: str) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in given):
        raise ApiError(
            401, "the API key is missing or wrong; send it as a bearer token or as x-api-key"
        )
