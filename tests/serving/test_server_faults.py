"""Limits and faults, with an engine that a test can hold still or break."""

import json
import socket
import threading
from contextlib import closing, contextmanager
from http.client import IncompleteRead

import pytest
import tiny
from pydantic import ValidationError
from servers import eventually, fetch, metric, send, server_thread

from blockdraft import BlockdraftError
from blockdraft.engine.loop import Engine
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.serving.guard import shape
from blockdraft.serving.limits import Limits
from blockdraft.serving.protocols.chat import ChatBody
from blockdraft.serving.protocols.completions import CompletionBody, CompletionReply
from blockdraft.serving.protocols.messages import MessagesBody
from blockdraft.serving.protocols.responses import ResponsesBody
from blockdraft.serving.task import Planner

PATH = "/v1/completions"
HEAD = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
BODY = {"prompt": "Hi", "max_tokens": 400, "logit_bias": {str(tiny.EOS): -100}}


class Gate(Proposer):
    """Holds each decoding step until it is opened."""

    def __init__(self):
        super().__init__()
        self.opened, self.reached, self.faults = threading.Event(), threading.Event(), []
        self.closed = []  # The lengths of the answers, as they left the engine.

    def open(self, job):
        if self.faults:
            raise self.faults.pop()

    def close(self, job):
        self.closed.append(len(job.output))

    def propose(self, jobs, max_rows):
        self.reached.set()
        self.opened.wait(60)
        return super().propose(jobs, max_rows)


@contextmanager
def gated(model, **limits):
    gate = Gate()
    with server_thread(model, gate, Limits(**{"cache_bytes": 1 << 30} | limits)) as port:
        try:
            yield gate, port
        finally:
            gate.opened.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_slot_within_a_step(model, stream):
    with gated(model) as (gate, port):
        with closing(send(port, PATH, BODY | {"stream": stream})):
            assert gate.reached.wait(60)
        for _ in range(3):  # Round trips, so that the server has seen the connection close.
            assert metric(port, "running") == 1
        gate.opened.set()
        eventually(lambda: metric(port, "answers_total", outcome="abandoned") == 1)
        assert (metric(port, "running"), metric(port, "passes_total")) == (0, 1)


def test_a_full_queue_answers_429_and_health_reports_the_stall(model):
    with gated(model, running=1, waiting=1, stall_seconds=3) as (gate, port):
        assert fetch(port, "/health")[0] == 200
        first = send(port, PATH, BODY)
        assert gate.reached.wait(60)
        second = send(port, PATH, BODY)
        eventually(lambda: metric(port, "waiting") == 1)
        assert fetch(port, PATH, BODY)[0] == 429
        eventually(lambda: fetch(port, "/health")[0] == 503)
        gate.opened.set()
        assert [each.getresponse().status for each in (first, second)] == [200, 200]
        assert fetch(port, "/health")[0] == 200


def test_answers_wait_for_cache_memory_and_end_where_it_does(model):
    with gated(model, cache_bytes=model.target.cache_bytes(450)) as (gate, port):
        assert "context length is 450" in fetch(port, PATH, BODY | {"prompt": "x" * 450})[1]
        both = send(port, PATH, BODY | {"n": 2})
        assert gate.reached.wait(60)
        assert (metric(port, "running"), metric(port, "waiting")) == (1, 1)
        gate.opened.set()
        assert both.getresponse().status == 200
        longest = json.loads(fetch(port, PATH, BODY | {"max_tokens": 32_000})[1])
        assert longest["usage"]["total_tokens"] == 450


def test_an_answer_without_a_limit_does_not_shut_out_a_short_one(model):
    with gated(model, cache_bytes=model.target.cache_bytes(450)) as (gate, port):
        endless = send(port, PATH, BODY | {"max_tokens": -1})
        assert gate.reached.wait(60)
        short = send(port, PATH, BODY | {"max_tokens": 2})
        eventually(lambda: metric(port, "waiting") == 1)
        gate.opened.set()
        assert [each.getresponse().status for each in (short, endless)] == [200, 200]
        assert gate.closed == [2, 448]


def test_a_paused_answer_is_reported_and_ends_with_the_same_text(model, monkeypatch):
    body, pause = BODY | {"n": 2, "seed": 1, "max_tokens": 320}, Engine.pause
    with gated(model) as (gate, port):
        gate.opened.set()
        expected = json.loads(fetch(port, PATH, body)[1])
    with gated(model, cache_bytes=(memory := model.target.cache_bytes(600))) as (gate, port):
        monkeypatch.setattr(Engine, "pause", lambda *x: (pause(*x), gate.opened.clear()))
        both = send(port, PATH, body)
        eventually(lambda: metric(port, "running") + metric(port, "waiting") == 2)
        gate.opened.set()
        eventually(lambda: metric(port, "paused") == 1)
        assert metric(port, "running") == metric(port, "waiting") == 1
        assert 0 < metric(port, "cache_bytes") < memory
        gate.opened.set()
        answer = json.load(both.getresponse())
        assert (answer["choices"], answer["usage"]) == (expected["choices"], expected["usage"])
        assert metric(port, "paused") == metric(port, "cache_bytes") == 0


def test_a_cache_too_small_for_any_answer_is_refused_at_the_start(model):
    with pytest.raises(BlockdraftError, match="--cache-mb"):
        Planner(model, Limits(model.target.cache_bytes(1), 0))


@pytest.mark.parametrize(("fault", "status"), [(MemoryError(), 503), (RuntimeError(), 500)])
def test_one_failing_request_harms_no_other(model, fault, status):
    with gated(model) as (gate, port):
        healthy = send(port, PATH, BODY)
        assert gate.reached.wait(60)
        gate.faults.append(fault)
        failing = send(port, PATH, BODY)
        eventually(lambda: metric(port, "waiting") == 1)
        gate.opened.set()
        assert [each.getresponse().status for each in (failing, healthy)] == [status, 200]


@pytest.mark.parametrize(
    "start",
    [b"", b"POST /tokenize HTTP/1.1\r\nHo", HEAD % 100 + b"{", HEAD % (9 << 20) + b"{"],
    ids=["nothing", "head", "body", "refused body"],
)
def test_a_client_that_stalls_or_trickles_is_dropped(model, start):
    def dropped():
        try:
            client.sendall(b"x" * bool(start))
            return client.recv(1 << 16) == b""
        except OSError as error:
            return isinstance(error, ConnectionError)

    with (
        gated(model, client_seconds=0.2) as (_, port),
        socket.create_connection(("127.0.0.1", port)) as client,
    ):
        client.sendall(start)
        client.setblocking(False)
        eventually(dropped)


def test_waiting_for_the_model_is_not_held_against_a_client(model):
    with gated(model, client_seconds=0.3) as (gate, port):
        patient = send(port, PATH, BODY)
        with socket.create_connection(("127.0.0.1", port)) as silent:
            assert silent.recv(1) == b""
        gate.opened.set()
        assert patient.getresponse().status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_answer_keeps_its_place_until_its_client_is_dropped(model, monkeypatch, stream):
    monkeypatch.setattr(CompletionReply, "_logprobs", lambda *_: "x" * (32 << 20))
    body = {"prompt": "Hi", "max_tokens": 1}
    with (
        gated(model, running=1, waiting=0, client_seconds=2) as (_, port),
        closing(send(port, PATH, body | {"stream": stream})) as unread,
    ):
        response = unread.getresponse()
        response.read(1)
        monkeypatch.undo()
        assert fetch(port, PATH, body)[0] == 429
        eventually(lambda: fetch(port, PATH, body)[0] == 200)
        with pytest.raises((IncompleteRead, ConnectionError)):
            response.read()


def test_a_stopping_server_cuts_off_a_late_answer_without_a_traceback(model, capfd):
    gate, limits = Gate(), Limits(1 << 30, client_seconds=3, drain_seconds=0, stall_seconds=0.5)
    with server_thread(model, gate, limits) as port:
        late = send(port, PATH, BODY)
        assert gate.reached.wait(60)
    gate.opened.set()
    with pytest.raises(ConnectionError):
        late.getresponse()
    assert not capfd.readouterr().err


def test_a_long_list_leaves_room_for_other_requests(model):
    with gated(model) as (gate, port):
        long = send(port, PATH, BODY | {"prompt": ["Hi"] * 200, "max_tokens": 2})
        assert gate.reached.wait(60)
        assert metric(port, "running") + metric(port, "waiting") <= 16
        gate.opened.set()
        assert len(json.load(long.getresponse())["choices"]) == 200


def test_large_bodies_are_tokenised_one_at_a_time(model, monkeypatch):
    together, encode = threading.Barrier(2), model.tokenizer.encode

    def meet(prompt, **settings):
        with pytest.raises(threading.BrokenBarrierError):
            together.wait(0.3)
        return encode(prompt, **settings)

    monkeypatch.setattr(model.tokenizer, "encode", meet)
    with gated(model) as (_, port):
        both = [send(port, PATH, {"prompt": "x" * 300_000}) for _ in range(2)]
        assert [each.getresponse().status for each in both] == [400, 400]


ZEROS = [0] * 600_000


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (ChatBody, {"messages": ZEROS, "tools": ZEROS, "stop": ZEROS}),
        (ChatBody, {"messages": [{"role": "user", "content": ZEROS, "tool_calls": ZEROS}]}),
        (
            CompletionBody,
            {"prompt": [[0.5] * 600_000], "logit_bias": {f"x{n}": 0 for n in range(999)}},
        ),
        (ResponsesBody, {"input": ZEROS, "tools": ZEROS, "include": ZEROS}),
        (MessagesBody, {"messages": ZEROS, "system": ZEROS, "tools": ZEROS}),
    ],
)
def test_a_long_wrong_list_is_one_fault(kind, body):
    with pytest.raises(ValidationError) as caught:
        kind.model_validate(body)
    assert caught.value.error_count() < 10


def test_brackets_inside_strings_are_not_structure():
    assert shape(rb'{"a": ["[[:[\"[[\\", {"b": "]]]"}]}') == (3, 5)
