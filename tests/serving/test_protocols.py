"""The Responses and Messages routes, held to their SDKs' own types, and the small routes."""

import json
import logging
import threading
from contextlib import closing
from itertools import islice

import anthropic.types
import openai.types.chat
import openai.types.responses
import pytest
from pydantic import TypeAdapter
from servers import eventually, fetch, send

from blockdraft.serving import exchange

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's.", "parameters": CITY}
OFFERS = {
    CHAT: {"messages": HELLO, "tools": [{"type": "function", "function": FUNCTION}]},
    RESPONSES: {"input": "Hello", "tools": [{"type": "function"} | FUNCTION]},
    MESSAGES: {
        "messages": HELLO,
        "tools": [{"name": "weather", "description": "Today's.", "input_schema": CITY}],
    },
}
CALL = '<tool_call>\n{{"name": "weather", "arguments": {{"city": "{}"}}}}\n</tool_call>'
TURN = "<think>Two cities.</think>Looking.\n" + CALL.format("Oslo") + "\n" + CALL.format("Lima")
ARGUMENTS = [{"city": "Oslo"}, {"city": "Lima"}]


def post(actor, path, body):
    status, text = fetch(actor.port, path, body)
    assert status == 200, text
    return json.loads(text)


def events(actor, path, body, kind):
    """A stream, checked against the SDK's type for its events."""
    found, adapter = [], TypeAdapter(kind)
    for block in fetch(actor.port, path, body | {"stream": True})[1].split("\n\n")[:-1]:
        *name, data = (line.partition(": ")[2] for line in block.splitlines())
        if data not in ("[DONE]", "waiting", '{"type": "ping"}'):
            found.append(adapter.validate_json(data))
            assert name == ([] if path == CHAT else [found[-1].type])
    return found


def test_chat_gives_reasoning_content_and_numbered_calls(actor):
    actor.says = TURN
    whole = openai.types.chat.ChatCompletion.model_validate(post(actor, CHAT, OFFERS[CHAT]))
    message = whole.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two cities.", "Looking.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    chunks = events(actor, CHAT, OFFERS[CHAT], openai.types.chat.ChatCompletionChunk)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [call.index for call in calls if call.id] == [0, 1]
    for index, call in enumerate(message.tool_calls):
        pieces = [x.function.arguments for x in calls if x.index == index]
        assert "".join(pieces) == call.function.arguments
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "tool_calls"


def test_a_response_streams_the_items_that_it_has_whole(actor):
    actor.says = TURN
    stream = events(actor, RESPONSES, OFFERS[RESPONSES], openai.types.responses.ResponseStreamEvent)
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    assert (stream[0].type, stream[-1].type) == ("response.created", "response.completed")
    output = stream[-1].response.output
    assert output == [event.item for event in stream if event.type == "response.output_item.done"]
    deltas = [event for event in stream if event.type.endswith(".delta")]
    texts = ["".join(x.delta for x in deltas if x.item_id == item.id) for item in output]
    assert texts[:2] == ["Two cities.", "Looking."] and [*map(json.loads, texts[2:])] == ARGUMENTS

    whole = openai.types.responses.Response.model_validate(
        post(actor, RESPONSES, OFFERS[RESPONSES])
    )
    kinds = ["reasoning", "message", "function_call", "function_call"]
    assert [item.type for item in whole.output] == [item.type for item in output] == kinds
    assert whole.output_text == "Looking."
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens <= TURN.index("Looking")


def test_a_message_streams_the_blocks_that_it_has_whole(actor):
    actor.says = TURN
    whole = anthropic.types.Message.model_validate(post(actor, MESSAGES, OFFERS[MESSAGES]))
    thought, text, *calls = whole.content
    assert (thought.thinking, text.text) == ("Two cities.", "Looking.")
    assert ([call.input for call in calls], whole.stop_reason) == (ARGUMENTS, "tool_use")
    stream = events(actor, MESSAGES, OFFERS[MESSAGES], anthropic.types.RawMessageStreamEvent)
    outline = [event.type for event in stream if event.type != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * 4
    assert outline == ["message_start", *blocks, "message_delta", "message_stop"]
    usage, counted = stream[-2].usage, post(actor, f"{MESSAGES}/count_tokens", OFFERS[MESSAGES])
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == counted["input_tokens"]


def test_one_conversation_is_one_prompt_on_every_route(actor):
    actor.says = TURN
    chat = post(actor, CHAT, OFFERS[CHAT])["choices"][0]["message"]
    results = [
        {"role": "tool", "tool_call_id": x["id"], "content": "Rain"} for x in chat["tool_calls"]
    ]
    system, thanks = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "So?"}
    post(actor, CHAT, OFFERS[CHAT] | {"messages": [system, *HELLO, chat, *results, thanks]})

    output = post(actor, RESPONSES, OFFERS[RESPONSES])["output"]
    results = [
        {"type": "function_call_output", "call_id": x["call_id"], "output": "Rain"}
        for x in output[2:]
    ]
    more = {"instructions": "Be brief.", "input": [*HELLO, *output, *results, thanks]}
    post(actor, RESPONSES, OFFERS[RESPONSES] | more)

    blocks = post(actor, MESSAGES, OFFERS[MESSAGES])["content"]
    results = [
        {"type": "tool_result", "tool_use_id": x["id"], "content": "Rain"} for x in blocks[2:]
    ]
    turns = [
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [*results, {"type": "text", "text": "So?"}]},
    ]
    post(actor, MESSAGES, OFFERS[MESSAGES] | {"system": "Be brief.", "messages": HELLO + turns})
    (_,), (second,) = set(actor.prompts[::2]), set(actor.prompts[1::2])
    assert all(text in second for text in ("Be brief.", "Two cities.", "Lima", "Rain", "So?"))


@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "failed"}])
def test_a_tools_examples_and_its_failure_reach_the_model(actor, failure):
    tools = [OFFERS[MESSAGES]["tools"][0] | {"input_examples": [{"city": "Lima"}]}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No city"} | failure
    post(actor, MESSAGES, {"messages": [{"role": "user", "content": [result]}], "tools": tools})
    assert "Lima" in actor.prompts[0] and "Error: No city" in actor.prompts[0]


def test_codexs_tools_are_taken_and_a_function_is_called_with_its_namespace(actor):
    actor.says = CALL.format("Oslo").replace("weather", "sky__weather")
    tools = [{"type": "namespace", "name": "sky", "tools": OFFERS[RESPONSES]["tools"]}]
    tools = [
        tools[0] | {"description": "Above."},
        {"type": "web_search", "external_web_access": False},
    ]
    (call,) = post(actor, RESPONSES, {"input": "Hello", "tools": tools})["output"]
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    post(actor, RESPONSES, {"input": [*HELLO, call], "tools": tools})
    assert actor.says in actor.prompts[-1] and "Above." in actor.prompts[-1]


@pytest.mark.parametrize("city", ["\\ud83d\\ude00", "é\\n</tool_call>"])
def test_a_message_has_the_arguments_as_written_or_as_far_as_they_came(actor, city):
    actor.says = CALL.format(city)
    (call,) = post(actor, MESSAGES, OFFERS[MESSAGES])["content"]
    assert call["input"] == {"city": json.loads(f'"{city}"')}
    cut = post(actor, MESSAGES, OFFERS[MESSAGES] | {"max_tokens": actor.says.index(city) + 2})
    assert (cut["stop_reason"], cut["content"][0]["input"]) == ("max_tokens", {})


def test_a_response_repeats_any_metadata(actor):
    metadata = {"half": "\ud83d"}
    assert post(actor, "/responses", {"input": "Hi", "metadata": metadata})["metadata"] == metadata


def test_tools_on_offer_do_not_hinder_ignore_eos(actor):
    found = post(actor, CHAT, OFFERS[CHAT] | {"ignore_eos": True, "max_tokens": 20})
    assert found["usage"]["completion_tokens"] == 20


@pytest.mark.parametrize(
    ("path", "sign"), [(CHAT, b": waiting"), (RESPONSES, b"in_progress\n"), (MESSAGES, b"ping\n")]
)
def test_a_stream_shows_life_while_the_prompt_is_read(actor, monkeypatch, path, sign):
    monkeypatch.setattr(exchange, "_PING_SECONDS", 0.01)
    read = threading.Event()
    actor.says = lambda prompt: "Done." if read.wait(60) else ""
    with closing(send(actor.port, path, OFFERS[path] | {"stream": True})) as connection:
        signs = list(islice((line for line in connection.getresponse() if sign in line), 3))
        read.set()
    assert len(signs) == 3


def test_each_route_says_why_an_answer_ended(actor):
    actor.says = "One. Two. Three."
    cut = post(actor, RESPONSES, {"input": "Hello", "max_output_tokens": 3})
    assert (cut["status"], cut["output"][0]["status"]) == ("incomplete", "incomplete")
    assert cut["incomplete_details"] == {"reason": "max_output_tokens"}
    for fields, ending in [
        ({}, ("One. Two. Three.", "end_turn", None)),
        ({"max_tokens": 3}, ("One", "max_tokens", None)),
        ({"stop_sequences": ["Three", "Two"]}, ("One. ", "stop_sequence", "Two")),
    ]:
        found = post(actor, MESSAGES, {"messages": HELLO} | fields)
        assert (found["content"][0]["text"], found["stop_reason"], found["stop_sequence"]) == ending


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_object", "schema": {"const": 42}}}),
        (CHAT, {"json_schema": {"const": 42}}),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "name": "x", "schema": {"const": 42}}}},
        ),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": {"const": 42}}}}),
    ],
)
def test_each_route_keeps_to_a_schema(actor, path, fields):
    found = post(actor, path, OFFERS[path] | {"tools": []} | fields)
    assert '"42"' in json.dumps([found.get(key) for key in ("choices", "output", "content")])


@pytest.mark.parametrize(
    ("path", "fields", "ending"),
    [
        (CHAT, {"chat_template_kwargs": {"greeting": "Well,"}}, "assistant\nWell,"),
        (CHAT, {"reasoning_effort": "none"}, "<think></think>"),
        (CHAT, {"reasoning_effort": "high"}, "assistant\n"),
        (RESPONSES, {"reasoning": {"effort": "none"}}, "<think></think>"),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "<think></think>"),
        (CHAT, {"messages": [*HELLO, {"role": "assistant", "content": "Good"}]}, "\nGood"),
        (MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": "Good"}]}, "\nGood"),
        (
            CHAT,
            {
                "messages": [*HELLO, {"role": "assistant", "content": "A"}],
                "add_generation_prompt": True,
            },
            "A<|end|><|start|>assistant\n",
        ),
    ],
)
def test_settings_reach_the_template(actor, path, fields, ending):
    post(actor, path, OFFERS[path] | fields)
    assert actor.prompts[0].endswith(ending)


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id needs stored state"),
        (RESPONSES, {"conversation": {"id": "conv_1"}}, "conversation needs stored state"),
        (RESPONSES, {"background": True}, "background needs stored state"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "item_reference"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "file_search"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input_image",
        ),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        (MESSAGES, {"container": "c"}, "container"),
        (CHAT, {"grammar": "root ::= 'a'"}, "grammar is not supported"),
        (CHAT, {"mirostat": 2}, "mirostat is not supported"),
        (CHAT, {"messages": [HELLO[0] | {"images": ["..."]}]}, "images is not supported"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"tools": OFFERS[CHAT]["tools"] * 2}, "same name"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(actor, path, fields, cause):
    status, text = fetch(actor.port, path, OFFERS[path] | fields)
    assert status == 400 and cause in json.loads(text)["error"]["message"]
    if path == MESSAGES:
        anthropic.types.ErrorResponse.model_validate_json(text)


@pytest.mark.parametrize("length", [5000, 1_000_000])
@pytest.mark.parametrize("path", [*OFFERS, "/v1/completions"])
def test_a_full_context_has_the_code_and_the_words_that_frameworks_know(actor, path, length):
    text = "x" * length
    body = {"messages": [{"role": "user", "content": text}]}
    body = {RESPONSES: {"input": text}, "/v1/completions": {"prompt": text}}.get(path, body)
    status, answer = fetch(actor.port, path, body | {"stream": True})
    error = json.loads(answer)["error"]
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert "This model's maximum context length is 4096 tokens" in error["message"]
    assert "prompt is too long" in error["message"]


def test_what_cannot_fit_is_refused_before_the_rest_is_tokenised(actor, roomy_model, monkeypatch):
    encode, seen = roomy_model.tokenizer.encode, []
    monkeypatch.setattr(
        roomy_model.tokenizer, "encode", lambda x, **more: seen.append(x) or encode(x, **more)
    )
    calls = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 2000}
    assert "context_length" in fetch(actor.port, CHAT, {"messages": [*HELLO, calls]})[1]
    assert (
        "context_length" in fetch(actor.port, "/v1/completions", {"prompt": ["a", "b" * 5000]})[1]
    )
    assert seen == ["b" * 5000]


def test_tokens_go_there_and_back_in_both_servers_shapes(actor):
    text = "é<|end|>" + "x" * 5000  # Longer than the context.
    found = post(actor, "/tokenize", {"content": text})
    assert found == post(actor, "/tokenize", {"prompt": text, "model": "any"})
    assert (found["count"], found["max_model_len"]) == (5003, 4096)
    back = post(actor, "/detokenize", {"tokens": found["tokens"]})
    assert back == {"content": text, "prompt": text}
    pieces = post(actor, "/tokenize", {"content": "éa", "with_pieces": True})["tokens"]
    assert [x["piece"] for x in pieces] == [[0xC3], [0xA9], "a"]
    usage = post(actor, CHAT, OFFERS[CHAT])["usage"]
    assert post(actor, "/tokenize", OFFERS[CHAT])["count"] == usage["prompt_tokens"]
    for path, body in [
        ("/tokenize", {}),
        ("/tokenize", {"content": "x" * 1_000_000}),
        ("/detokenize", {"tokens": [261]}),
    ]:
        assert fetch(actor.port, path, body)[0] == 400


def test_the_model_list_suits_both_sdks_and_gives_the_context(actor):
    (card,) = json.loads(fetch(actor.port, "/v1/models")[1])["data"]
    assert openai.types.Model.model_validate(card).max_model_len == 4096
    assert anthropic.types.ModelInfo.model_validate(card).max_input_tokens == 4096


def test_each_request_has_one_line_in_the_log_without_its_text(actor, caplog):
    secret = [{"role": "user", "content": "219961", "mood": "219961"}]
    caplog.set_level(logging.INFO, "blockdraft.serving")
    fetch(actor.port, "/health")
    caplog.clear()  # An earlier request's line may have come late.
    fetch(actor.port, "/health")
    post(actor, f"{CHAT}?q=219961", {"messages": secret, "new\nfield": 1, "keep_alive": 5})
    eventually(lambda: caplog.messages)
    fetch(actor.port, CHAT, {"messages": secret, "temperature": "x219961"})
    eventually(lambda: len(caplog.messages) > 1)
    answered, refused = caplog.messages
    assert answered.startswith(f"POST {CHAT} 200") and "7 generated" in answered
    assert r"ignored 'new\nfield', 'mood';" in answered
    assert refused.startswith(f"POST {CHAT} 400") and "temperature" in refused
    assert "219961" not in answered + refused
