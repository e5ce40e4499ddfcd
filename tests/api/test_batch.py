from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest
import tiny
from backends.test_torch_backend import FAMILIES
from variants import VARIANTS, made_from

from blockdraft import LLM, BlockdraftError
from blockdraft.backends.native.state import RecurrentCache
from blockdraft.engine.loop import Engine

SHARED = "Translate this line into Norwegian: "
PROMPTS = [SHARED + text for text in ("Why", "Why not", "", "How" * 20)] + ["Hi", "Hi"]
PROMPTS += [f"{SHARED}{n} cats" for n in range(20)]


@pytest.fixture(scope="module")
def llm(folder, drafter_folder):
    return LLM(folder, drafter_folder, threads=1)


@pytest.fixture
def passes(monkeypatch):
    """How many jobs each step had."""
    sizes, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda x: sizes.append(len(x.jobs)) or step(x))
    return sizes


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "seed": 3, "stop": "a"}])
def test_each_answer_is_the_one_that_plain_decoding_gives_alone(llm, folder, options):
    plain = LLM(folder, "none", threads=1)
    expected = [plain.generate(prompt, max_tokens=12, **options) for prompt in PROMPTS]
    answers = llm.generate_batch(PROMPTS, max_tokens=12, **options)
    assert [(x.text, x.token_ids) for x in answers] == [(x.text, x.token_ids) for x in expected]


def test_rows_run_together_and_their_shared_start_runs_once(llm, passes):
    answers = llm.generate_batch(PROMPTS[6:], max_tokens=12)
    assert min(x.cached_tokens for x in answers) == len(f"^user\n{SHARED}")
    assert max(passes) > 8 and passes.count(1) < 12


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "gemma2"])
def test_caches_that_cannot_go_back_share_a_start_too(name):
    llm = LLM(tiny.model(name, **FAMILIES[name]), "none", tokenizer=tiny.tokenizer())
    prompts = [SHARED + text for text in ("Why", "Why not", "How", "When")]
    answers = llm.generate_batch(prompts, max_tokens=4)
    assert [x.token_ids for x in answers] == [
        llm.generate(x, max_tokens=4).token_ids for x in prompts
    ]
    assert min(x.cached_tokens for x in answers) >= len(SHARED)


def test_only_the_shared_start_pays_for_copies_of_a_state(tmp_path, monkeypatch):
    marked = []
    monkeypatch.setattr(RecurrentCache, "bookmark", lambda cache: marked.append(cache.length))
    llm = LLM(tiny.save(made_from(VARIANTS["lfm2"]), tmp_path), "none", backend="native", threads=1)
    answers = llm.generate_batch([2 * SHARED + x * 70 for x in "abc"], max_tokens=2)
    assert marked == [64] and min(x.cached_tokens for x in answers) >= 2 * len(SHARED)


def test_scarce_memory_means_fewer_rows_at_a_time(folder, passes, monkeypatch):
    llm = LLM(folder, "none", threads=1)
    monkeypatch.setattr(llm._model.target, "available_memory", lambda: 0)
    assert len(llm.generate_batch(PROMPTS[:4], max_tokens=4)) == 4 and max(passes) == 1


def test_a_prompt_that_waits_for_memory_still_gets_its_shared_start(folder, monkeypatch):
    llm = LLM(folder, "none", threads=1)
    monkeypatch.setattr("blockdraft.api.scheduler.default_memory", lambda target: 0)
    prompts = [start + end for start in (SHARED, SHARED[::-1]) for end in "abc"]
    answers = llm.generate_batch(prompts, max_tokens=4)
    assert {x.cached_tokens for x in answers} == {len(f"^user\n{SHARED}")}


def test_a_bad_prompt_is_named_before_any_runs_or_takes_its_answers_place(llm, passes):
    prompts = ["One", "x" * 600, {"prompt": "Three", "max_tokens": 1}, {"max_tokens": 1}]
    with pytest.raises(BlockdraftError, match=r"prompts\[1\].*shorten it"):
        llm.generate_batch(prompts)
    with pytest.raises(BlockdraftError, match="a list of prompts"):
        llm.generate_batch("One")
    assert not passes
    one, two, three, four = llm.stream_batch(prompts, max_tokens=3)
    assert (len(one.token_ids), len(three.token_ids)) == (3, 1)
    assert isinstance(two, BlockdraftError) and isinstance(four, BlockdraftError)


def test_an_endless_batch_can_be_left(llm, passes):
    assert len(list(islice(llm.stream_batch(map(str, count()), max_tokens=9), 3))) == 3
    passes.clear()
    llm.generate("Hi", max_tokens=2)
    assert max(passes) == 1


def test_threads_share_an_instance_with_their_batches(llm):
    def answer(prompts):
        return [x.token_ids for x in llm.generate_batch(prompts, max_tokens=6)]

    with ThreadPoolExecutor(3) as pool:
        parts = list(pool.map(answer, (PROMPTS[:9], PROMPTS[9:18], PROMPTS[18:])))
    assert [tokens for part in parts for tokens in part] == answer(PROMPTS)
