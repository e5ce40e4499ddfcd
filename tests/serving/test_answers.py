"""Stops, continued messages and budgets, from a request to its response."""

import json

import pytest
import tiny
from servers import fetch, server_thread
from test_protocols import CALL, CHAT, CITY, HELLO, MESSAGES, OFFERS, post
from text.vocabularies import llama_2

from blockdraft import LLM
from blockdraft.api.generation import Generator
from blockdraft.api.loading import Model, Placement
from blockdraft.api.options import Options
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.rules import Bias
from blockdraft.serving.answers import answers_to
from blockdraft.serving.limits import Limits
from blockdraft.serving.task import Planner, Task
from blockdraft.serving.tools.rule import AnswerRule

LIMITS = Limits(1 << 30, 0)


def test_a_stop_string_spares_thoughts_and_calls_and_ends_the_decoding(actor):
    said = "<think>END</think>" + CALL.format("WEST END") + "The END"
    actor.says = said + " is not here."
    found = post(actor, MESSAGES, OFFERS[MESSAGES] | {"stop_sequences": ["END"]})
    thought, call, text = found["content"]
    assert (thought["thinking"], call["input"], text["text"]) == (
        "END",
        {"city": "WEST END"},
        "The ",
    )
    assert found["usage"]["output_tokens"] == len(said)


def test_a_call_that_ends_early_is_not_reported_as_complete(actor, monkeypatch):
    monkeypatch.setattr(AnswerRule, "adjust", lambda rule, logits: None)
    actor.says = CALL.partition("city")[0].format()
    assert post(actor, MESSAGES, OFFERS[MESSAGES])["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(("strict", "status"), [(None, 200), (False, 200), (True, 400)])
def test_only_a_strict_format_is_refused_for_a_set(actor, strict, status):
    form = {"schema": {"items": {"type": "array", "uniqueItems": True}}, "strict": strict}
    actor.says = "[[1, 2]]"
    for field in (
        {"response_format": {"type": "json_schema", "json_schema": form}},
        {"text": {"format": form}},
    ):
        found, text = fetch(actor.port, CHAT, {"messages": HELLO} | field)
        assert found == status and ("uniqueItems" if strict else actor.says) in text


def test_json_goes_on_from_its_start(actor):
    def body(start):
        messages = [*HELLO, {"role": "assistant", "content": start}]
        return {"messages": messages, "json_schema": CITY}

    actor.says = 'Oslo"}'
    assert post(actor, CHAT, body('{"city": "'))["choices"][0]["message"]["content"] == 'Oslo"}'
    status, text = fetch(actor.port, CHAT, body('{"town": "'))
    assert status == 400 and "last message" in text


@pytest.mark.parametrize("start", ["Set", "😀"])
def test_a_continuation_keeps_its_first_space_with_sentencepiece(tmp_path, start):
    tokenizer = llama_2(chat_template="{{ messages | map(attribute='content') | join }}")
    tiny.model(vocab_size=len(tokenizer), eos_token_id=2).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    messages = [*HELLO, {"role": "assistant", "content": start}]
    options = {"max_tokens": 2, "logit_bias": {tokenizer.convert_tokens_to_ids("▁the"): 100}}
    model = Model.load(tmp_path, Placement("native", threads=1))
    with server_thread(model, Proposer(), LIMITS) as port:
        found = json.loads(fetch(port, CHAT, {"messages": messages} | options)[1])
    assert found["choices"][0]["message"]["content"] == " the the"
    llm = LLM(tmp_path, "none", threads=1)
    assert llm.generate(messages, continue_final_message=True, **options).text == " the the"


@pytest.mark.parametrize(
    ("budget", "thought"), [(0, ""), (3, "Hm,"), (5, "Hm, 天"), (99, "Hm, 天气")]
)
def test_a_budget_closes_the_thought(roomy_model, budget, thought):
    tokenizer, written = roomy_model.tokenizer, []

    class Thinker(Bias):
        """Thinks, and answers once its thought is closed."""

        def adjust(self, logits):
            _, closed, said = tokenizer.decode(written).partition("</think>")
            script = tokenizer.encode_text("Yes" if closed else "<think>Hm, 天气</think>" * 2)
            logits[[*script, tiny.EOS][len(said if closed else written)]] += 1000

        advance = written.append

    task, planner = Task([HELLO], Options(), thinking_budget=budget), Planner(roomy_model, LIMITS)
    (answer,) = answers_to(task, roomy_model, planner.requests(task, planner.encode(task)))
    answer.request.rules.insert(0, Thinker({}))
    generator = Generator(roomy_model, Proposer())
    generator.submit(answer.request, answer.add)
    while not answer.completion:
        generator.step()
    assert [part.text for part in answer.parts] == [*filter(None, [thought]), "Yes"]
