"""Real clients, each with its defaults: ask about the weather, run the tool, return the answer."""

import asyncio
import json

import agents
import anthropic
import langchain.agents
import langchain_openai
import openai
import pydantic_ai

QUESTION = "What is the weather in Oslo?"
ASKED = [{"role": "user", "content": QUESTION}]
FUNCTION = {"name": "get_weather", "description": "Get the weather in a city."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CITY |= {"additionalProperties": False}


def environment(url):
    """All that the clients are told."""
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "none",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
    }


def openai_chat(get_weather, stream):
    completions = openai.OpenAI().chat.completions
    tools = [{"type": "function", "function": FUNCTION | {"parameters": CITY, "strict": True}}]

    def ask(messages):
        if not stream:
            return completions.create(model="any", messages=messages, tools=tools)
        with completions.stream(model="any", messages=messages, tools=tools) as events:
            return events.get_final_completion()

    message = ask(ASKED).choices[0].message
    (call,) = message.tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    told = {"role": "tool", "tool_call_id": call.id, "content": result}
    return ask([*ASKED, message, told]).choices[0].message.content


def openai_responses(get_weather, stream):
    responses = openai.OpenAI().responses
    tools = [{"type": "function", "parameters": CITY, "strict": True} | FUNCTION]

    def ask(items):
        if not stream:
            return responses.create(model="any", input=items, tools=tools)
        with responses.stream(model="any", input=items, tools=tools) as events:
            return events.get_final_response()

    *_, call = output = ask(ASKED).output
    result = get_weather(**json.loads(call.arguments))
    told = {"type": "function_call_output", "call_id": call.call_id, "output": result}
    return ask([*ASKED, *output, told]).output_text


def anthropic_messages(get_weather, stream):
    client = anthropic.Anthropic()
    fields = {"model": "any", "max_tokens": 1024, "tools": [FUNCTION | {"input_schema": CITY}]}

    def ask(messages):
        if not stream:
            return client.messages.create(messages=messages, **fields)
        with client.messages.stream(messages=messages, **fields) as events:
            return events.get_final_message()

    *_, call = blocks = ask(ASKED).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    return ask(ASKED + turns).content[-1].text


def openai_agents(get_weather, stream):
    # The SDK's own client would outlive the event loop of the first run.
    agents.set_default_openai_client(openai.AsyncOpenAI(), use_for_tracing=False)
    agent = agents.Agent(name="Assistant", tools=[agents.function_tool(get_weather)])

    async def run():
        config = agents.RunConfig(tracing_disabled=True)
        if not stream:
            return await agents.Runner.run(agent, QUESTION, run_config=config)
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(run()).final_output


def _pydantic_ai(model):
    def client(get_weather, stream):
        async def listen(context, events):
            async for _ in events:
                pass

        agent = pydantic_ai.Agent(model, tools=[get_weather])
        return asyncio.run(
            agent.run(QUESTION, event_stream_handler=listen if stream else None)
        ).output

    return client


def langchain_agent(get_weather, stream):
    agent = langchain.agents.create_agent(langchain_openai.ChatOpenAI(model="any"), [get_weather])
    if not stream:
        return agent.invoke({"messages": ASKED})["messages"][-1].text
    *_, (_, state) = agent.stream({"messages": ASKED}, stream_mode=["messages", "values"])
    return state["messages"][-1].text


CLIENTS = {
    "openai chat": openai_chat,
    "openai responses": openai_responses,
    "anthropic": anthropic_messages,
    "OpenAI Agents SDK": openai_agents,
    "Pydantic AI, chat": _pydantic_ai("openai-chat:any"),
    "Pydantic AI, responses": _pydantic_ai("openai-responses:any"),
    "Pydantic AI, messages": _pydantic_ai("anthropic:any"),
    "LangChain": langchain_agent,
}
