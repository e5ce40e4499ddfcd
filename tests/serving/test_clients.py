"""Agent frameworks complete a tool loop.

With BLOCKDRAFT_TEST_MODEL set to a model that calls tools, they also do so with that.
"""

import os
from dataclasses import replace

import pytest
from clients import CLIENTS, environment
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from servers import server_thread

from blockdraft.api.loading import Model, Placement
from blockdraft.serving.limits import Limits

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
FORECAST = "Sleet, 7 degrees"
each_client = pytest.mark.parametrize("client", CLIENTS.values(), ids=CLIENTS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def point_at(monkeypatch):
    def point(url):
        for name, value in environment(url).items():
            monkeypatch.setenv(name, value)

    return point


def tool_loop(client, stream):
    cities = []

    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return FORECAST

    answer = client(get_weather, stream)
    assert cities == ["Oslo"]
    return answer


@both_ways
@each_client
def test_a_client_completes_a_tool_loop(actor, point_at, client, stream):
    point_at(actor.url)
    actor.says = lambda prompt: "It sleets." if FORECAST in prompt else f"<think>Ask.</think>{CALL}"
    assert tool_loop(client, stream) == "It sleets."
    assert len(actor.prompts) == 2 and CALL in actor.prompts[1]


def test_langchain_recognises_a_full_context(actor, point_at):
    point_at(actor.url)
    with pytest.raises(ContextOverflowError):
        ChatOpenAI(model="any").invoke("x" * 5000)


@pytest.fixture(scope="module")
def real_url():
    if not (name := os.environ.get("BLOCKDRAFT_TEST_MODEL")):
        pytest.skip("needs BLOCKDRAFT_TEST_MODEL")
    model = Model.load(name, Placement(threads=1, quantize="int8"))
    model = replace(model, sampling_defaults={"temperature": 0})  # Or it may choose not to call.
    with server_thread(model, model.proposer(), Limits(1 << 32, 1 << 28)) as port:
        yield f"http://127.0.0.1:{port}"


@both_ways
@each_client
def test_a_real_model_completes_a_tool_loop(real_url, point_at, client, stream):
    point_at(real_url)
    assert "7" in tool_loop(client, stream)
