"""Keys, hosts and origins. Only the headers are foreign: every request goes to loopback."""

from contextlib import closing

import pytest
from servers import fetch, send, server_thread
from starlette.datastructures import Headers

from blockdraft import BlockdraftError
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.serving.access import Access, checked_origin
from blockdraft.serving.errors import ApiError
from blockdraft.serving.limits import Limits

SITE = "https://site.example"
NETWORK = Access(local_name=None)


@pytest.mark.parametrize(
    ("access", "headers", "status"),
    [
        (Access(), {"host": "LocalHost:8000"}, 200),
        (Access(), {"host": "[::1]:8000", "origin": "http://127.0.0.1:3000"}, 200),
        (Access(), {"host": "host.docker.internal:8000"}, 200),
        (Access(), {"host": "site.example:8000"}, 403),
        (Access(), {"host": "127.0.0.1.site.example"}, 403),
        (Access(), {"host": "site.example", "origin": "http://site.example"}, 403),
        (Access(), {"origin": SITE}, 403),
        (Access(), {"origin": "null"}, 403),
        (Access(), {"origin": ""}, 403),
        (Access(), {"origin": "http://localhost.site.example"}, 403),
        (Access(origins=[SITE]), {"origin": SITE}, 200),
        (Access(origins=[SITE]), {"host": "site.example"}, 200),
        (Access(origins=[SITE]), {"origin": "https://other.example"}, 403),
        (Access(origins=["*"]), {"origin": SITE}, 200),
        (NETWORK, {"host": "box.lan:8000", "origin": "http://box.lan:8000"}, 200),
        (NETWORK, {"host": "box.lan:8000", "origin": SITE}, 403),
        (Access("k"), {"host": "site.example", "authorization": "bearer k"}, 200),
        (Access("k"), {"x-api-key": "k", "authorization": "Bearer other"}, 200),
        (Access("k"), {"x-api-key": "wrong", "authorization": "Basic k"}, 401),
    ],
)
def test_who_is_let_in(access, headers, status):
    try:
        access.check("/v1/models", Headers(headers))
    except ApiError as error:
        assert error.status == status
    else:
        assert status == 200


def test_only_trusted_pages_get_cors_and_a_foreign_one_gets_nothing(model):
    def allowed(origin):
        with closing(send(port, "/v1/models", headers={"Origin": origin})) as connection:
            response = connection.getresponse()
            return response.status, response.getheader("Access-Control-Allow-Origin")

    with server_thread(model, Proposer(), Limits(1 << 30), access=Access(origins=[SITE])) as port:
        for origin in (SITE, "http://localhost:5173"):
            assert allowed(origin) == (200, origin)
        assert allowed("https://other.example") == (403, None)
        for path in ("/", "/health", "/metrics"):
            status, text = fetch(port, path, headers={"Host": "other.example"})
            assert status == 403 and "--allow-origin" in text


def test_an_origin_is_read_as_browsers_write_it():
    assert checked_origin("HTTPS://Site.example:443/") == SITE
    for wrong in ("site.example", f"{SITE}/page", "https://*.example"):
        with pytest.raises(BlockdraftError, match="a scheme and a host"):
            checked_origin(wrong)
