from types import SimpleNamespace

import pytest
import tiny
from servers import server_thread

from blockdraft.api.loading import Model, Placement
from blockdraft.engine.request import Job
from blockdraft.serving.limits import Limits

TEMPLATE = """\
{% if tools %}<|start|>system
Tools: {{ tools | tojson }}
Call one as <tool_call>
{"name": ..., "arguments": ...}
</tool_call><|end|>{% endif %}
{% for m in messages %}<|start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{{ greeting }}{% endif %}"""


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """With room for tools, and a template that shows calls and reasoning."""
    folder = tiny.save(tiny.model(max_position_embeddings=4096), tmp_path_factory.mktemp("roomy"))
    tiny.tokenizer(TEMPLATE).save_pretrained(folder)
    return Model.load(folder, Placement("native", threads=1))


@pytest.fixture(scope="session")
def roomy_port(roomy_model):
    with server_thread(
        roomy_model, roomy_model.proposer("lookup"), Limits(1 << 30, 1 << 26)
    ) as port:
        yield port


@pytest.fixture
def actor(roomy_model, roomy_port, monkeypatch):
    """A server whose model much prefers to write `says`: a text, or a function of the prompt.

    Grammars and stops act on it as on any model. `prompts` are those that it has read.
    """
    tokenizer, choose, scripts = roomy_model.tokenizer, Job.choose, {}
    actor = SimpleNamespace(port=roomy_port, url=f"http://127.0.0.1:{roomy_port}", prompts=[])
    actor.says = "Hello."

    def recite(job, output, row):
        if job not in scripts:
            actor.prompts.append(tokenizer.decode(job.request.prompt))
            text = actor.says(actor.prompts[-1]) if callable(actor.says) else actor.says
            scripts[job] = tokenizer.encode_text(text)
        script, place = scripts[job], len(job.output)
        output.logits[row][script[place] if place < len(script) else tiny.EOS] += 1000
        return choose(job, output._replace(choose=None), row)

    monkeypatch.setattr(Job, "choose", recite)
    return actor
