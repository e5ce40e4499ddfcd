"""Who runs when memory is short, and that a pause changes nothing in an answer."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tiny
from oracles import oracle_for
from variants import VARIANTS, made_from

from blockdraft import LLM
from blockdraft.api.generation import Generator
from blockdraft.api.loading import Model, Placement
from blockdraft.api.scheduler import Abandoned, Scheduler
from blockdraft.engine.loop import Engine
from blockdraft.engine.prefixes import PrefixCache
from blockdraft.engine.propose.chain import ChainProposer
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling

WORDS = {"type": "array", "items": {"enum": ["apple", "pear", "plum"]}, "minItems": 20}
OPTIONS = {
    "greedy": {"ignore_eos": True},
    "seeded": {"ignore_eos": True, "temperature": 0.9, "seed": 5, "logprobs": 2},
    "penalties": {"ignore_eos": True, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    "grammar": {"json_schema": WORDS, "temperature": 1.0, "seed": 2},
}


@pytest.fixture
def pauses(monkeypatch):
    """The jobs that were paused. Little room is left to grow, so that short answers will do."""
    jobs, pause = [], Engine.pause
    monkeypatch.setattr("blockdraft.api.scheduler.ROOM_TO_GROW", 8)
    monkeypatch.setattr(Engine, "pause", lambda engine, job: jobs.append(job) or pause(engine, job))
    return jobs


def scheduler_for(model, tokens, proposer=None, prefix_cache_bytes=0):
    generator = Generator(model, proposer or Proposer(), prefix_cache_bytes)
    return Scheduler(generator, model.target.cache_bytes(tokens))


def submit(scheduler, *sizes):
    """Each size is the length of a prompt, and of its answer."""
    requests = [Request(tiny.tokens(a, seed), b) for seed, (a, b) in enumerate(sizes)]
    return [scheduler.submit(request) for request in requests]


def finish(scheduler):
    scheduler.run_until(lambda: not scheduler.tickets)


def run_with_pauses(target, proposer, request, prefixes):
    """It is paused in its prompt, in its answer, and while it reads these again."""
    engine = Engine(target, proposer, prefixes)
    job = engine.submit(request)
    for steps in (1, 3, 1, 5, 5):
        for _ in range(steps):
            engine.step()
        engine.pause(job)
        engine.resume(job)
    while engine.jobs:
        engine.step()
    return job


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", ["llama", "gemma 3", "qwen3.5", "lfm2"])
def test_every_kind_of_cache_resumes_with_the_same_tokens_and_drafts(tmp_path, family, backend):
    folder = tiny.save(made_from(VARIANTS[family]), tmp_path)
    target = Model.load(folder, Placement(backend, threads=1)).target
    target.max_rows = 160
    request = Request(tiny.tokens(290), 65, Sampling(0.8, seed=1), top_logprobs=1)
    plain, oracle = oracle_for(target, request, 1, depth=0 if target.refusal else 3)
    steps = tiny.run(target, ChainProposer(oracle), request).steps
    for prefixes in (None, PrefixCache(1 << 26)):
        job = run_with_pauses(target, ChainProposer(oracle), request, prefixes)
        assert (job.tokens, job.cached_tokens) == (plain.tokens, 0)
        assert job.steps == steps  # The drafter kept its place.
        assert backend == "torch" or job.logprobs == plain.logprobs


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_batches_and_threads_write_the_same_when_memory_runs_out(
    folder, drafter_folder, pauses, monkeypatch, options
):
    prompts, options = ["One", "Two", "Three", "Four"], options | {"max_tokens": 70}
    plain, llm = LLM(folder, "none", threads=1), LLM(folder, drafter_folder, threads=1)
    expected = [plain.generate(prompt, **options) for prompt in prompts]
    monkeypatch.setattr("blockdraft.api.scheduler.default_memory", lambda x: x.cache_bytes(200))
    answers = llm.generate_batch(prompts, **options)
    assert pauses
    with ThreadPoolExecutor(4) as pool:
        answers += pool.map(lambda prompt: llm.generate(prompt, **options), prompts)
    for answer, alone in zip(answers, 2 * expected, strict=True):
        assert (answer.text, answer.token_ids) == (alone.text, alone.token_ids)
        assert answer.logprobs == alone.logprobs


def test_what_runs_stays_within_the_limit_and_the_oldest_is_never_paused(model, pauses):
    def is_over():
        jobs = scheduler.generator.engine.jobs
        assert sum(job.cache.length for job in jobs) <= 100
        return not scheduler.tickets

    scheduler = scheduler_for(model, 100)
    tickets = submit(scheduler, *5 * [(10, 60)])
    scheduler.run_until(is_over)
    assert [len(ticket.outcome.token_ids) for ticket in tickets] == 5 * [60]
    assert 0 < len(pauses) < 12 and tickets[0].request not in [job.request for job in pauses]


def test_a_small_request_passes_a_large_one_but_cannot_starve_it(model, pauses):
    scheduler = scheduler_for(model, 120)
    first, large, small = submit(scheduler, (50, 10), (100, 5), (30, 80))
    scheduler.run_until(lambda: small.running)
    assert first.running and not large.running
    scheduler.run_until(lambda: large.outcome)
    assert first.outcome and small.paused


def test_a_request_larger_than_the_limit_runs_alone(model):
    scheduler = scheduler_for(model, 20)
    huge, tiny_one = submit(scheduler, (50, 10), (2, 2))
    scheduler.run_until(lambda: huge.outcome)
    assert huge.outcome.finish_reason == "length" and not tiny_one.job


@pytest.mark.parametrize(
    ("window", "prefix_cache_bytes", "rows"), [(None, 0, 48), (9, 0, 9), (9, 1, 9 + 48)]
)
@pytest.mark.parametrize(("spare", "running"), [(0, 3), (-1, 2)])
def test_features_count_before_they_are_computed(
    model, pauses, window, prefix_cache_bytes, rows, spare, running
):
    each = model.target.cache_bytes(48) + rows * 2 * tiny.SHAPE["hidden_size"] * 4
    generator = Generator(model, Proposer((0, 2), window), prefix_cache_bytes)
    scheduler = Scheduler(generator, 3 * each + spare)
    tickets = submit(scheduler, *4 * [(40, 99)])
    scheduler.run_until(lambda: tickets[0].running)
    assert sum(ticket.running for ticket in tickets) == running


def test_what_the_proposer_holds_counts_and_is_remembered_in_a_pause(model, pauses):
    class Heavy(Proposer):
        def held_bytes(self, job):
            return model.target.cache_bytes(60)

    scheduler = scheduler_for(model, 100, Heavy())
    submit(scheduler, (5, 20), (5, 20))
    finish(scheduler)
    assert len(pauses) == 1


def test_a_pause_frees_the_cache_and_a_paused_request_can_be_left(model, pauses):
    scheduler = scheduler_for(model, 60)
    kept, left = submit(scheduler, (10, 40), (10, 40))
    scheduler.run_until(lambda: left.running)
    cache = weakref.ref(left.job.cache)
    scheduler.run_until(lambda: left.paused)
    assert cache() is None
    left.abandoned = True
    finish(scheduler)
    assert isinstance(left.outcome, Abandoned) and len(kept.outcome.token_ids) == 40


def test_the_prefix_cache_spares_a_paused_request_from_reading_again(model, pauses, monkeypatch):
    scheduler, rows, verify = scheduler_for(model, 60, None, 1 << 24), [], model.target.verify

    def counting(segments, taps):
        rows.extend(token for segment in segments for token in segment.tree.tokens)
        return verify(segments, taps)

    monkeypatch.setattr(model.target, "verify", counting)
    submit(scheduler, (10, 40), (10, 40))
    finish(scheduler)
    assert pauses and len(rows) == 2 * 49


def test_a_failure_to_resume_ends_only_that_request(model, pauses, monkeypatch):
    def fail(engine, job, prefixes):
        raise MemoryError

    monkeypatch.setattr(Engine, "resume", fail)
    scheduler = scheduler_for(model, 60)
    first, failed = submit(scheduler, (10, 40), (10, 40))
    scheduler.run_until(lambda: first.outcome)
    last = scheduler.submit(replace(first.request, max_tokens=2))
    finish(scheduler)
    assert isinstance(failed.outcome, MemoryError)
    assert last.outcome.token_ids == first.outcome.token_ids[:2]


def test_a_failed_pass_spares_a_paused_request(model, pauses, monkeypatch):
    scheduler = scheduler_for(model, 60)
    failed, spared = submit(scheduler, (10, 40), (10, 40))
    scheduler.run_until(lambda: spared.paused)
    with monkeypatch.context() as patch:
        patch.setattr(model.target, "verify", lambda *_: 1 / 0)
        scheduler.run_until(lambda: failed.outcome)
    finish(scheduler)
    assert isinstance(failed.outcome, ZeroDivisionError)
    assert spared.outcome.token_ids == tiny.run(model.target, None, spared.request).output
