"""Limits and faults, with an engine that a test can hold still or break."""

import threading
from contextlib import closing, contextmanager

import jsonschema_rs
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from servers import eventually, fetch, metric, send, server_thread

from blockdraft.engine.propose.proposer import Proposer
from blockdraft.serving.calls import call_schema, read_call
from blockdraft.serving.guard import nesting
from blockdraft.serving.limits import Limits
from blockdraft.serving.parsing import Parser, Span

PATH = "/v1/completions"
BODY = {"prompt": "Hi", "max_tokens": 400, "logit_bias": {str(tiny.EOS): -100}}


class Gate(Proposer):
    """Holds each decoding step until it is opened."""

    def __init__(self):
        super().__init__()
        self.opened, self.reached, self.faults = threading.Event(), threading.Event(), []

    def open(self, job):
        if self.faults:
            raise self.faults.pop()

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


def test_answers_wait_for_cache_memory_and_an_impossible_one_is_refused(model):
    with gated(model, cache_bytes=450 * model.target.cache_bytes_per_token) as (gate, port):
        assert "more cache" in fetch(port, PATH, BODY | {"max_tokens": 500})[1]
        both = send(port, PATH, BODY | {"n": 2})
        assert gate.reached.wait(60)
        assert (metric(port, "running"), metric(port, "waiting")) == (1, 1)
        gate.opened.set()
        assert both.getresponse().status == 200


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


def test_qwens_tagged_arguments_take_their_types_from_the_schema():
    body = "<function=f><parameter=a>\n12\n</parameter>\n<parameter=b>\n12\n</parameter></function>"
    tools = {"f": {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}}
    assert read_call(body, tools) == ("f", '{"a": "12", "b": 12}')


def test_each_tool_keeps_its_own_definitions():
    tools = {
        name: {"$ref": "#/definitions/x", "definitions": {"x": {"const": name}}} for name in "fg"
    }
    valid = jsonschema_rs.validator_for(call_schema(tools)).is_valid
    assert [valid({"name": "f", "arguments": value}) for value in "fg"] == [True, False]


def test_brackets_inside_strings_are_not_nesting():
    assert nesting(rb'{"a": ["[[[\"[[\\", {"b": "]]]"}]}') == 3


REPLY = (
    "\n<think>\nA < b.\n</think>\n\nLet me <look>. "
    '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}'
    '\n</tool_call>\n<tool_call>{"name": "g"}</tool_call> Done <tool_call>{"name'
)


@given(cuts=st.sets(st.integers(0, len(REPLY))) | st.just(set(range(len(REPLY)))))
def test_parsing_does_not_depend_on_the_chunks(cuts):
    parser, edges, merged = (
        Parser(reasons=True, tools={"f": {}}),
        [0, *sorted(cuts), len(REPLY)],
        [],
    )
    chunks = [REPLY[edges[place] : edges[place + 1]] for place in range(len(edges) - 1)]
    for span in [
        *(span for chunk in chunks for span in parser.feed(chunk)),
        *parser.feed("", last=True),
    ]:
        if merged and merged[-1].kind == span.kind != "call":
            span = Span(span.kind, merged.pop().text + span.text)
        merged.append(span)
    assert merged == [
        Span("reasoning", "A < b."),
        Span("content", "Let me <look>."),
        Span("call", '{"x": "\\u00e9"}', "f"),
        Span("call", "{}", "g"),
        Span("content", 'Done<tool_call>{"name'),
    ]
