"""What agents and proxies really send: other routes' fields, their own tools, long histories."""

import base64
import http.client
import json
import random
import sys
from contextlib import closing

import openai.types.responses
import pytest
from servers import fetch
from test_protocols import CALL, CHAT, HELLO, MESSAGES, OFFERS, RESPONSES, events, post

from blockdraft.serving.protocols.chat import ChatBody
from blockdraft.serving.protocols.completions import CompletionBody
from blockdraft.serving.protocols.messages import MessagesBody
from blockdraft.serving.protocols.responses import ResponsesBody

COMPLETIONS = "/v1/completions"
BODIES = {
    CHAT: ChatBody,
    RESPONSES: ResponsesBody,
    MESSAGES: MessagesBody,
    COMPLETIONS: CompletionBody,
}
PLAIN = {CHAT: {"messages": HELLO}, RESPONSES: {"input": "Hello"}, MESSAGES: {"messages": HELLO}}
FORMAT = {"type": "json_schema", "schema": {"const": 42}}
chat_routes = pytest.mark.parametrize("path", PLAIN)


def task(path, fields):
    return BODIES[path].model_validate(PLAIN[path] | fields).task()


@pytest.mark.parametrize("path", BODIES)
def test_each_field_of_another_route_is_taken_or_refused(path):
    names = {name for body in BODIES.values() for name in body.model_fields}
    ignored = names - BODIES[path].model_fields.keys() - BODIES[path].LACKING.keys()
    assert ignored <= {"metadata", "stream_options", "include", "parallel_tool_calls"}


@chat_routes
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop_sequences": ["Two"]}, "One "),
        ({"max_output_tokens": 2}, "On"),
        ({"max_completion_tokens": 2}, "On"),
        ({"response_format": {"type": "json_schema", "json_schema": FORMAT}}, "42"),
        ({"text": {"format": FORMAT}}, "42"),
        ({"output_config": {"format": FORMAT}}, "42"),
        ({"json_schema": FORMAT["schema"], "response_format": {"type": "json_object"}}, "42"),
    ],
)
def test_another_routes_setting_shapes_the_answer(actor, path, fields, text):
    actor.says = "One Two"
    found = post(actor, path, PLAIN[path] | fields)
    assert f'"{text}"' in json.dumps([found.get(key) for key in ("choices", "output", "content")])


@chat_routes
@pytest.mark.parametrize("field", ["system", "instructions"])
def test_another_routes_system_prompt_opens_the_conversation(actor, path, field):
    post(actor, path, PLAIN[path] | {field: "Be brief."})
    assert actor.prompts[0].startswith("<|start|>system\nBe brief.<|end|>")


@chat_routes
@pytest.mark.parametrize(
    ("fields", "effort", "budget"),
    [
        ({}, None, None),
        ({"thinking": {"type": "adaptive"}}, "medium", None),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max", None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, "medium", 7),
        ({"think": False}, "none", None),
        ({"think": "low"}, "low", None),
        ({"enable_thinking": True, "thinking_budget_tokens": 0}, "medium", 0),
        ({"reasoning": {"effort": "high", "max_tokens": 9}}, "high", 9),
        ({"reasoning": {"enabled": False}}, "none", None),
        ({"reasoning_effort": "low", "reasoning_budget_tokens": -1}, "low", None),
    ],
)
def test_each_way_to_ask_for_thinking_works_on_each_route(path, fields, effort, budget):
    found = task(path, fields)
    assert (found.options["reasoning_effort"], found.thinking_budget) == (effort, budget)


def test_a_thought_ends_at_its_budget(actor):
    actor.says = "<think>" + "hm " * 20 + "</think>Yes."
    thinking = {"type": "enabled", "budget_tokens": 16}
    thought, text = post(actor, MESSAGES, {"messages": HELLO, "thinking": thinking})["content"]
    assert 0 < len(thought["thinking"]) <= 16 and text["type"] == "text"


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"input": "Hi"}, "use /v1/responses"),
        (CHAT, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (MESSAGES, {"n": 2}, "use /v1/chat/completions"),
        (RESPONSES, {"logprobs": True}, "does not take logprobs"),
        (COMPLETIONS, {"prompt": "Hi", "system": "Be brief."}, "does not take system"),
        (MESSAGES, {"tools": [{"name": "f", "parameters": {}}]}, "parameters"),
        (MESSAGES, {"messages": [HELLO[0] | {"tool_calls": [{}]}]}, "tool_calls"),
        (CHAT, {"think": True, "reasoning_effort": "none"}, "contradicts think"),
        (CHAT, {"json_schema": {"const": 1}, "text": {"format": FORMAT}}, "contradicts"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ],
)
def test_what_a_route_cannot_apply_is_refused(actor, path, fields, cause):
    status, text = fetch(actor.port, path, PLAIN.get(path, {}) | fields)
    assert status == 400 and cause in json.loads(text)["error"]["message"]


def history(path, results):
    """Calls for Oslo and Cairo, and then `results`, by the calls' ids."""
    cities = {city: {"city": city} for city in ("Oslo", "Cairo")}
    if path == MESSAGES:
        calls = [{"type": "tool_use", "id": x, "name": "f", "input": cities[x]} for x in cities]
        ends = [{"type": "tool_result", "tool_use_id": x, "content": results[x]} for x in results]
        turns = [{"role": "assistant", "content": calls}, {"role": "user", "content": ends}]
        return {"messages": HELLO + turns}
    functions = {x: {"name": "f", "arguments": json.dumps(cities[x])} for x in cities}
    if path == RESPONSES:
        calls = [{"type": "function_call", "call_id": x} | functions[x] for x in cities]
        ends = [
            {"type": "function_call_output", "call_id": x, "output": results[x]} for x in results
        ]
        return {"input": HELLO + calls + ends}
    calls = [{"id": x, "function": functions[x]} for x in cities]
    ends = [{"role": "tool", "tool_call_id": x, "content": results[x]} for x in results]
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, *ends]}


@chat_routes
def test_results_in_another_order_reach_their_own_calls(actor, path):
    post(actor, path, history(path, {"Cairo": "Hot", "Oslo": "Cold"}))
    assert sorted(["Hot", "Cold", "Cairo", "Oslo"], key=actor.prompts[0].index) == [
        "Oslo",
        "Cairo",
        "Cold",
        "Hot",
    ]


@chat_routes
@pytest.mark.parametrize("size", [100, 5 << 20])
def test_the_model_is_told_of_an_image_in_a_result(actor, path, size):
    data = base64.b64encode(b"\x89PNG\r\n" + random.Random(0).randbytes(size)).decode()
    image = {
        CHAT: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        RESPONSES: {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        MESSAGES: {"type": "image", "source": {"type": "base64", "data": data}},
    }[path]
    text = f'It begins "{data[:40]}":'
    post(actor, path, history(path, {"Oslo": [{"type": "text", "text": text}, image]}))
    assert f"{text}\n[The tool returned an image here. You cannot see it" in actor.prompts[0]
    assert actor.prompts[0].count(data[:8]) == 1


@pytest.mark.parametrize(
    ("path", "tool"),
    [
        (RESPONSES, {"type": "web_search", "external_web_access": True}),
        (RESPONSES, {"type": "web_search_preview"}),
        (CHAT, {"type": "web_search", "web_search": {"enable": True}}),
        (MESSAGES, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}),
    ],
)
def test_a_web_search_on_offer_changes_nothing(actor, path, tool):
    post(actor, path, OFFERS[path])
    post(actor, path, OFFERS[path] | {"tools": [*OFFERS[path]["tools"], tool]})
    assert actor.prompts[0] == actor.prompts[1]


def test_a_custom_tool_makes_a_round_trip(actor):
    patch = '*** Begin Patch\n+say "é😀"\n*** End Patch'
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    body = {"input": "Hello", "tools": [{"type": "custom", "name": "patch", "format": grammar}]}
    call = CALL.replace("weather", "patch").replace("city", "input")
    actor.says = call.format(json.dumps(patch)[1:-1])

    stream = events(actor, RESPONSES, body, openai.types.responses.ResponseStreamEvent)
    deltas = [x.delta for x in stream if x.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == patch and len(deltas) > 1
    assert stream[-1].response.output[0].input == patch and "start: hunk+" in actor.prompts[0]

    forced = body | {"tool_choice": {"type": "custom", "name": "patch"}}
    (item,) = post(actor, RESPONSES, forced)["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", patch)
    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Applied"}
    search = {"type": "web_search_call", "action": {"type": "search"}}
    post(actor, RESPONSES, body | {"input": [*HELLO, search, item, result]})
    written = call.format(json.dumps(patch, ensure_ascii=False)[1:-1])
    assert f"{written}<|end|><|start|>tool\nApplied" in actor.prompts[-1]


@pytest.mark.parametrize("gap", ["\n", "", None])
def test_claude_codes_billing_line_is_no_part_of_the_prompt(actor, gap):
    line = "x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch=a5145;"
    texts = [line, "Be brief."] if gap is None else [f"{line}{gap}Be brief."]
    blocks = [{"type": "text", "text": text} for text in texts]
    post(actor, MESSAGES, {"messages": HELLO, "system": "Be brief."})
    post(actor, MESSAGES, {"messages": HELLO, "system": blocks})
    post(actor, CHAT, {"messages": [{"role": "system", "content": blocks}, *HELLO]})
    assert len(set(actor.prompts)) == 1


@pytest.mark.parametrize("through_proxy", [False, True])
@pytest.mark.parametrize(
    ("fields", "shared"),
    [
        ({}, False),
        ({"user": "ann"}, False),
        ({"cache_salt": ""}, False),
        ({"cache_salt": "s"}, True),
    ],
)
def test_clients_at_other_addresses_share_a_cache_only_by_a_salt(
    actor, request, through_proxy, fields, shared
):
    if sys.platform == "darwin" and not through_proxy:
        pytest.skip("loopback has one address")

    def hits(address):
        headers = {"X-Forwarded-For": address} if through_proxy else {}
        source = ("127.0.0.1" if through_proxy else address, 0)
        body = {"messages": [{"role": "user", "content": request.node.name}], "max_tokens": 1}
        with closing(http.client.HTTPConnection("127.0.0.1", actor.port, 60, source)) as connection:
            connection.request("POST", CHAT, json.dumps(body | fields), headers)
            usage = json.load(connection.getresponse())["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > len(request.node.name)

    assert [hits(f"127.0.0.{n}") for n in (2, 3, 2)] == [False, shared, True]
