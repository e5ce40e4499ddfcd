"""The official client against a real server process."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema_rs
import openai
import pytest
import schemathesis
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import checks
from servers import fetch, metric, send, server_process, server_thread

from blockdraft import LLM
from blockdraft.api.loading import Model, Placement
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.serving.limits import Limits

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"
ENDLESS = {str(tiny.EOS): -100}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "Lima"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def port(folder, drafter_folder):
    with server_process("--model", folder, "--drafter", drafter_folder, "--api-key", "secret") as (
        _,
        port,
    ):
        yield port


@pytest.fixture(scope="module")
def client(port):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="secret", max_retries=0)


@pytest.fixture(scope="module")
def plain(folder):
    return LLM(folder, "none", threads=1)


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(
        model="any", messages=messages, **{"max_tokens": 30} | fields
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.8},
        {"temperature": 1.5, "top_k": 4},
        {"temperature": 1.5, "min_p": 0.3},
        {"temperature": 0, "repetition_penalty": 1.5},
        {"temperature": 0, "frequency_penalty": -2},
        {"temperature": 0, "presence_penalty": -2},
        {"temperature": 0, "logit_bias": {64: 4}},
        {"temperature": 1, "logit_bias": {64: 5}, "stop": ["a"]},
    ],
)
def test_each_field_acts_as_in_plain_decoding_streamed_or_not(client, plain, fields):
    expected = plain.generate(HELLO, max_tokens=30, seed=7, **fields)
    if len(fields) > 1:
        unchanged = plain.generate(HELLO, max_tokens=30, seed=7, temperature=fields["temperature"])
        assert expected.token_ids != unchanged.token_ids
    whole = chat(client, seed=7, extra_body=fields)
    assert whole.choices[0].message.content == expected.text
    assert whole.choices[0].finish_reason == expected.finish_reason
    assert whole.usage.completion_tokens == len(expected.token_ids)

    *chunks, last = chat(
        client, seed=7, extra_body=fields, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_several_choices_parts_and_logprobs(client, plain):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    fields = {"max_tokens": None, "max_completion_tokens": 9, "logprobs": True, "top_logprobs": 2}
    response = chat(client, parts, n=3, seed=4, **fields)
    for choice in response.choices:
        expected = plain.generate(
            HELLO, max_tokens=9, temperature=1, seed=4 + choice.index, logprobs=2
        )
        entries = choice.logprobs.content
        assert choice.message.content == expected.text
        assert b"".join(bytes(x.bytes) for x in entries).decode(errors="replace") == expected.text
        assert [x.logprob for x in entries] == [x.logprob for x in expected.logprobs]
        assert {len(x.top_logprobs) for x in entries} == {2}
    assert (response.usage.prompt_tokens, len(response.choices)) == (expected.prompt_tokens, 3)


def test_completions_continue_raw_text(client, plain):
    response = client.completions.create(
        model="any", prompt=["One", "Two"], temperature=0, logprobs=1
    )
    for choice, prompt in zip(response.choices, ["One", "Two"], strict=True):
        expected = plain.generate(prompt, raw=True, max_tokens=16)
        assert (choice.text, len(choice.logprobs.text_offset)) == (
            expected.text,
            len(expected.token_ids),
        )


@pytest.mark.parametrize("seed", range(3))
def test_a_schema_holds_and_gives_the_plain_text(client, plain, seed):
    wanted = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    (choice,) = chat(client, response_format=wanted, seed=seed, max_tokens=60).choices
    assert jsonschema_rs.is_valid(WEATHER, json.loads(choice.message.content))
    assert (
        choice.message.content
        == plain.generate(HELLO, json_schema=WEATHER, temperature=1, seed=seed).text
    )
    text = (
        chat(client, response_format={"type": "json_object"}, seed=seed).choices[0].message.content
    )
    assert text.startswith("{")


def test_a_forced_tool_call_and_its_result_make_a_round_trip(client):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
    (choice,) = chat(client, tools=tools, tool_choice="required", max_tokens=90).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert jsonschema_rs.is_valid(WEATHER, json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    assert chat(client, [*HELLO, choice.message.model_dump(), result], tools=tools).choices


def test_fields_that_ask_for_nothing_are_accepted(client, plain):
    neutral = {"functions": None, "modalities": ["text"], "reasoning_effort": "none", "top_p": 0}
    neutral |= {
        "cache_prompt": True,
        "keep_alive": "5m",
        "prediction": {},
        "return_meta_info": True,
    }
    neutral |= {"grammar": "", "mirostat": 0, "typical_p": 1.0, "stop": [""], "never_heard_of": 1}
    neutral |= {"repeat_penalty": 1, "repetition_penalty": 1, "top_k": -1, "logit_bias": []}
    answer = chat(client, extra_body=neutral).choices[0].message.content
    assert answer == plain.generate(HELLO, max_tokens=30).text


def test_special_values_mean_what_they_do_elsewhere(client, plain):
    def usage(**fields):
        return chat(client, extra_body=fields).usage

    assert usage(max_tokens=-1, ignore_eos=True).total_tokens == 512
    assert usage(n_predict=3, ignore_eos=True).completion_tokens == 3
    assert usage(max_tokens=0).completion_tokens == 0
    assert usage(logit_bias={tiny.EOS: 1e9}).completion_tokens == 1
    assert usage(logit_bias={tiny.EOS: 1e9}, ignore_eos=True).completion_tokens == 30
    assert len({chat(client, seed=-1).choices[0].message.content for _ in range(3)}) > 1
    first = plain.generate(HELLO, max_tokens=1).token_ids[0]
    banned = chat(client, temperature=0, extra_body={"logit_bias": [[first, False]]})
    expected = plain.generate(HELLO, max_tokens=30, logit_bias={first: -100})
    assert banned.choices[0].message.content == expected.text


def test_llama_servers_penalty_counts_the_last_64_tokens(client, plain):
    def text(**fields):
        return (
            chat(client, max_tokens=150, temperature=0, extra_body=fields)
            .choices[0]
            .message.content
        )

    def expected(window):
        options = {"repetition_penalty": 3, "repetition_window": window}
        return plain.generate(HELLO, max_tokens=150, **options).text

    assert text(repeat_penalty=3) == expected(64) != expected(None)
    assert text(repeat_penalty=3, repeat_last_n=-1) == text(repetition_penalty=3) == expected(None)
    assert text(repeat_penalty=3, repeat_last_n=0) == text()


def test_a_prompt_may_be_token_ids_or_a_list_longer_than_the_queue(client, plain, model):
    def texts(prompt):
        fields = {"model": "any", "prompt": prompt, "temperature": 0, "max_tokens": 3}
        return [choice.text for choice in client.completions.create(**fields).choices]

    prompts = [str(number) for number in range(170)]
    expected = [plain.generate(prompt, raw=True, max_tokens=3).text for prompt in prompts]
    ids = [model.tokenizer.encode_text(prompt) for prompt in prompts]
    assert texts(prompts) == expected
    assert (texts(ids[:3]), texts(ids[99])) == (expected[:3], [expected[99]])


def test_special_tokens_are_kept_unless_skipped(client):
    def text(**fields):
        fields |= {"model": "any", "max_tokens": 2, "logit_bias": {tiny.MASK: 100}}
        completion = client.completions.create(model="any", prompt="Hi", extra_body=fields)
        return completion.choices[0].text

    assert (text(), text(skip_special_tokens=True)) == ("<|mask|>" * 2, "")


def test_every_route_gives_the_plain_text(client, port, plain):
    expected = plain.generate(HELLO, max_tokens=30, temperature=1, seed=3).text
    fields = {"model": "any", "extra_body": {"seed": 3, "max_tokens": 30}}
    assert client.responses.create(input="Hello", **fields).output_text == expected
    events = client.responses.create(input="Hello", stream=True, **fields)
    assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == expected
    messages = anthropic.Anthropic(base_url=f"http://127.0.0.1:{port}", api_key="secret").messages
    assert messages.create(messages=HELLO, max_tokens=30, **fields).content[0].text == expected
    with messages.stream(messages=HELLO, max_tokens=30, **fields) as stream:
        assert stream.get_final_text() == expected


@pytest.mark.parametrize("field", ["user", "prompt_cache_key", "cache_salt", "safety_identifier"])
def test_clients_who_name_themselves_have_caches_of_their_own(client, field):
    usages = [chat(client, max_tokens=1, extra_body={field: name}).usage for name in "aba"]
    assert [x.prompt_tokens_details.cached_tokens > 0 for x in usages] == [False, False, True]


def test_sampling_fields_that_are_left_out_come_from_the_model(reference, plain, tmp_path):
    defaults = {"temperature": 2.0, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3}
    tiny.edit_json(
        tiny.save(reference, tmp_path) / "generation_config.json", do_sample=True, **defaults
    )
    model = Model.load(tmp_path, Placement("native", threads=1))
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    with server_thread(model, Proposer(), Limits(1 << 30)) as port:
        for sent in ({}, {"temperature": 0.5}, neutral):
            options = {"max_tokens": 30, "seed": 1} | sent
            (choice,) = json.loads(fetch(port, CHAT, {"messages": HELLO} | options)[1])["choices"]
            assert choice["message"]["content"] == plain.generate(HELLO, **defaults | options).text


def test_thinking_is_reported_apart(client):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    message = chat(client, extra_body=thinking, temperature=0).choices[0].message
    assert message.reasoning_content and not message.content


def test_a_second_turn_is_cached_and_equals_a_cold_run(client, plain):
    messages = [{"role": "user", "content": "A long story. " * 12}]
    first = chat(client, messages, temperature=0)
    messages += [{"role": "assistant", "content": first.choices[0].message.content}, *HELLO]
    second = chat(client, messages, temperature=0)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert second.choices[0].message.content == plain.generate(messages, max_tokens=30).text


def test_text_under_load_equals_text_alone(client, plain):
    def ask(seed):
        messages = [{"role": "user", "content": "Hi" * (1 + 37 * seed % 150)}]
        expected = plain.generate(messages, max_tokens=30, temperature=1, seed=seed).text
        return chat(client, messages, seed=seed).choices[0].message.content == expected

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(ask, range(32)))


def test_accepted_guesses_reach_usage_and_metrics(client, port, folder):
    before = metric(port, "accepted_total", position="1")
    usage = chat(client, logit_bias={"64": 100}, max_tokens=200).usage
    assert usage.completion_tokens_details.accepted_prediction_tokens > 0
    assert metric(port, "accepted_total", position="1") > before
    assert metric(port, "tau") > 1 and metric(port, "first_token_seconds_count") > 0
    unaided = chat(client, logit_bias={"64": 100}, extra_body={"speculate": False}).usage
    assert unaided.completion_tokens_details.accepted_prediction_tokens == 0
    assert [model.id for model in client.models.list()] == [str(folder)]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"messages": HELLO, "audio": {"voice": "x"}}, 400, "audio is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "content"),
        ({"messages": HELLO, "temperature": -1}, 400, "temperature"),
        ({"messages": HELLO, "top_logprobs": 2}, 400, "top_logprobs"),
        ({"messages": HELLO, "logit_bias": {"9999": 1}}, 400, "logit_bias"),
        ({"messages": HELLO, "tool_choice": "required"}, 400, "tool_choice"),
        ({"messages": HELLO, "logit_bias": {"\ud800": 1}}, 400, ""),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, 400, "shorten it"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, ""),
        ({"messages": HELLO, "stop": ["a"] * 17}, 400, "at most 16"),
        (
            {
                "messages": HELLO,
                "response_format": {"type": "json_object", "json_schema": {"schema": {}}},
            },
            400,
            "needs the type json_schema",
        ),
        (
            {
                "messages": HELLO,
                "reasoning_effort": "none",
                "chat_template_kwargs": {"enable_thinking": True},
            },
            400,
            "drop one",
        ),
        ({"messages": []}, 400, "messages"),
        ("{", 400, "JSON"),
        (b"\xff", 400, ""),
        ("[" * 5000, 400, "nested"),
        ("[[]]".encode("utf-16"), 400, "UTF-8"),
        ({"messages": [{}] * 200_000}, 400, "50,000 objects"),
        (" " * (3 << 20), 413, "bytes"),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_a_bad_request_gets_an_error_in_openais_shape(port, body, status, cause):
    found, text = fetch(port, CHAT, body)
    error = json.loads(text)["error"]
    assert (found, set(error)) == (status, {"message", "type", "param", "code"})
    assert cause in error["message"]


def test_the_key_guards_all_but_health_and_the_page(port):
    statuses = {
        path: fetch(port, path, key="wrong")[0]
        for path in ("/", "/health", "/metrics", "/v1/models")
    }
    assert statuses == {"/": 200, "/health": 200, "/metrics": 401, "/v1/models": 401}
    assert fetch(port, CHAT, {"messages": HELLO}, key="")[0] == 401


@pytest.mark.skipif("sys.platform == 'win32'", reason="has no SIGTERM to catch")
def test_sigterm_lets_a_running_stream_finish_and_waits_for_no_stalled_client(folder):
    with server_process("--model", folder) as (process, port):
        stalled = send(port, CHAT, "{", headers={"Content-Length": "100"})
        body = {"messages": HELLO, "stream": True, "logit_bias": ENDLESS, "n": 8}
        response = send(port, CHAT, body).getresponse()
        response.readline()
        process.send_signal(signal.SIGTERM)
        rest = response.read().decode()
        assert rest.count('"finish_reason": "length"') == 8 and rest.endswith("[DONE]\n\n")
        process.wait(20)  # Sooner than the client's own deadline.
        stalled.close()
        process.reader.join()
        assert all(re.match(r"[\d-]{10} [\d:]{8} POST", line) for line in process.log)


@pytest.mark.parametrize(
    "path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/tokenize"]
)
def test_no_request_from_the_servers_own_schema_breaks_it(port, path):
    operation = schemathesis.openapi.from_url(f"http://127.0.0.1:{port}/openapi.json")[path]["POST"]

    @given(case=st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]))
    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    def check(case):
        case.call_and_validate(
            headers={"Authorization": "Bearer secret"},
            checks=[checks.not_a_server_error, checks.status_code_conformance],
        )

    check()
