"""What a request must pass before anything parses it: access, and caps on its size and shape."""

import re

import numpy as np
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from blockdraft.serving.access import Access
from blockdraft.serving.errors import ApiError
from blockdraft.serving.limits import Limits

# Agents keep the images that tools returned in their history. Nothing here reads them, so they do
# not count towards the cap. This finds a JSON string that is a PNG, JPEG, GIF, WebP or PDF file.
_ENCODED_FILE = re.compile(
    rb'("(?<!\\")(?:data:[\w/]{1,32};base64,)?(?:iVBORw0K|/9j/|R0lGOD|UklGR|JVBERi))[\w+/]+'
)
_WITH_FILES = 16  # Times the cap.


def shape(body: bytes) -> tuple[int, int]:
    """A JSON text's depth, and how many objects, arrays and fields it has, without parsing it."""
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    text = text[~np.logical_xor.accumulate(text == ord('"'))]
    opens, closes = ((text == a) | (text == b) for a, b in (b"[{", b"]}"))
    depth = (opens.view(np.int8) - closes).cumsum(dtype=np.int32).max(initial=0)
    return int(depth), int(np.count_nonzero(opens | (text == ord(":"))))


class Guard:
    def __init__(self, app: ASGIApp, limits: Limits, access: Access) -> None:
        self._app, self._limits, self._access = app, limits, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            headers = Headers(scope=scope)
            self._access.check(scope["path"], headers)
            body = await self._read(headers, receive)
            self._check(body)
        except ApiError as error:
            return await error.response(scope["path"])(scope, receive, send)
        # Every body is JSON, although `curl -d` calls it a form.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    async def _read(self, headers: Headers, receive: Receive) -> bytes:
        limit, body, received, more = self._limits.body_bytes, bytearray(), 0, True
        most = limit * _WITH_FILES
        too_large = ApiError(
            413, f"the body is over {limit:,} bytes ({most:,} with images); send less"
        )
        if int(headers.get("content-length", 0)) > most:
            raise too_large
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ApiError(408, "the request's body is incomplete; send it again")
            body += (piece := message.get("body", b""))
            received, more = received + len(piece), message.get("more_body", False)
            if len(body) > (2 * limit if more else limit):  # So that few pieces cause a search.
                body = bytearray(_ENCODED_FILE.sub(rb"\1", body))
                if len(body) > limit or received > most:
                    raise too_large
        return bytes(body)

    def _check(self, body: bytes) -> None:
        limits, (depth, members) = self._limits, shape(body)
        if b"\0" in body:  # Python would read UTF-16, in which `shape` cannot follow strings.
            raise ApiError(400, "the body is not JSON in UTF-8; encode it as UTF-8")
        if depth > limits.nesting:
            raise ApiError(400, f"the body is nested over {limits.nesting} deep; flatten it")
        if members > limits.members:
            raise ApiError(
                400, f"the body has over {limits.members:,} objects, arrays and fields; send less"
            )
