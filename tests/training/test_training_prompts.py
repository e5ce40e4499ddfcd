"""The requests that a run's prompts become."""

import shutil

import pytest
import tiny

from blockdraft.api.loading import Model, Placement
from blockdraft.text.messages import Conversation
from blockdraft.training.data.answering import answer
from blockdraft.training.data.corpus import Corpus
from blockdraft.training.data.prompts import PromptSource
from blockdraft.training.processes import Processes
from blockdraft.training.recipe import Recipe


@pytest.mark.parametrize("prompts", [[Conversation([{"role": "user", "content": "Hi"}])], []])
def test_the_model_writes_no_token_that_it_suppresses(folder, tmp_path, prompts):
    (allowed,) = Model.load(folder, Placement("native", threads=1)).tokenizer.encode_text("7")
    shutil.copytree(folder, copy := tmp_path / "model")
    suppressed = [token for token in range(tiny.VOCAB) if token != allowed]
    tiny.edit_json(copy / "generation_config.json", suppress_tokens=suppressed)
    model = Model.load(copy, Placement("native", threads=1))
    recipe = Recipe(answers=1, answer_tokens=8, prompt_tokens=1000)
    source = PromptSource(model, prompts, recipe, Corpus(tmp_path), Processes())
    (example,) = answer(model.target, (), source.requests(lambda: False), lambda: False, 1)
    assert {*example.tokens[example.prompt_length :]} == {allowed}
    assert prompts or "7777" in model.tokenizer.decode(example.tokens[: example.prompt_length])
