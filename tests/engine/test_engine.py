"""Whatever is guessed, the tokens are those of plain decoding."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import ACCURACIES, PROPOSERS, EagerTreeProposer, Oracle, oracle_for
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from blockdraft import BlockdraftError
from blockdraft.engine.loop import Engine
from blockdraft.engine.prefixes import PrefixCache
from blockdraft.engine.propose.chain import ChainProposer
from blockdraft.engine.request import Request
from blockdraft.engine.rules import Bias, Penalties
from blockdraft.engine.sampling import Sampling

PROMPT = tiny.tokens(12)
each_accuracy = pytest.mark.parametrize("accuracy", ACCURACIES.values(), ids=ACCURACIES)
samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 0.3, 0.7, 1.5]),
    top_k=st.sampled_from([0, 3, 50]),
    top_p=st.sampled_from([1, 0.9, 0.4]),
    min_p=st.sampled_from([0, 0.1]),
    seed=st.integers(0, 2**64 - 1),
)


def test_plain_decoding_matches_transformers(target, reference):
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=30, eos_token_id=None)
    assert tiny.run(target, None, Request(PROMPT, 30)).tokens == expected[0].tolist()


@each_accuracy
@pytest.mark.parametrize("depth", [1, 2, 4, 7, 15])
def test_every_block_size_gives_the_plain_tokens(target, accuracy, depth):
    request = Request(PROMPT, 49)
    plain, oracle = oracle_for(target, request, accuracy, depth=depth)
    job = tiny.run(target, ChainProposer(oracle), request)
    assert job.tokens == plain.tokens
    fewest = -(-48 // (depth + 1))
    assert {1: job.steps == fewest, 0.5: fewest < job.steps < 48, 0: job.steps == 48}[accuracy]


@given(
    sampling=samplings,
    kind=st.sampled_from(list(PROPOSERS)),
    accuracy=st.sampled_from([0, 0.5, 0.8, 1]),
    length=st.integers(1, 250),
    max_tokens=st.integers(1, 60),
    eos=st.frozensets(st.integers(0, 255), max_size=6),
)
def test_any_drafter_and_stop_give_the_plain_tokens(
    target, sampling, kind, accuracy, length, max_tokens, eos
):
    request = Request((PROMPT * 21)[:length], max_tokens, sampling, eos)
    plain, oracle = oracle_for(target, request, accuracy)
    job = tiny.run(target, PROPOSERS[kind](oracle), request)
    assert (job.tokens, job.finish_reason) == (plain.tokens, plain.finish_reason)


def test_a_tree_accepts_a_second_guess_that_a_chain_misses(target):
    request = Request(PROMPT, 200)
    text = tiny.run(target, None, request).tokens
    tree, chain = (
        tiny.run(target, EagerTreeProposer(Oracle(text, 0.5), lookup=False, forks=forks), request)
        for forks in (True, False)
    )
    assert tree.tokens == chain.tokens == text
    assert tree.steps < 0.9 * chain.steps


@pytest.mark.parametrize("place", range(13))
def test_any_end_token_anywhere_in_a_block_ends_text_and_cache(target, place):
    plain, oracle = oracle_for(target, Request(PROMPT, 20), 1)
    end = plain.output[place]
    request = Request(PROMPT, 20, eos_tokens=frozenset([tiny.EOS, end]))
    job = tiny.run(target, ChainProposer(oracle), request)
    assert job.output == plain.output[: plain.output.index(end) + 1]
    assert (job.finish_reason, job.cache.length) == ("stop", len(job.tokens) - 1)


@pytest.mark.parametrize("budget", range(1, 14))
def test_a_perfect_drafter_keeps_to_every_budget(target, budget):
    plain, oracle = oracle_for(target, Request(PROMPT, 20), 1)
    job = tiny.run(target, ChainProposer(oracle), Request(PROMPT, budget))
    assert (job.output, job.finish_reason) == (plain.output[:budget], "length")


@pytest.mark.parametrize("kind", PROPOSERS)
def test_the_last_block_shrinks_at_the_context_limit(target, kind):
    request = Request(tiny.tokens(target.max_positions - 9), 100)
    plain, oracle = oracle_for(target, request, 1)
    job = tiny.run(target, PROPOSERS[kind](oracle), request)
    assert (job.tokens, len(job.output), job.finish_reason) == (plain.tokens, 9, "length")


def test_decoding_goes_on_past_the_drafters_own_limit(model, tmp_path):
    tiny.save_random_drafter(tmp_path, tiny.drafter_config(max_position_embeddings=16))
    request = Request(PROMPT, 40)
    job = tiny.run(model.target, model.proposer(tmp_path, paper=True), request)
    assert job.tokens == tiny.run(model.target, None, request).tokens


def test_the_mask_id_survives_in_prompt_and_output(model, drafter_folder):
    def request():
        return Request([tiny.MASK, *PROMPT, tiny.MASK], 30, rules=[Bias({tiny.MASK: 3})])

    plain = tiny.run(model.target, None, request())
    job = tiny.run(model.target, model.proposer(drafter_folder, paper=True), request())
    assert 0 < plain.output.count(tiny.MASK) < 30
    assert job.tokens == plain.tokens


@pytest.mark.parametrize(("heat", "top_k", "top_p"), [(1, 0, 1), (0.7, 5, 1), (1.5, 20, 0.7)])
def test_sampled_frequencies_match_the_target(target, reference, heat, top_k, top_p):
    def distribution(tokens):
        with torch.no_grad():
            logits = TemperatureLogitsWarper(float(heat))(None, reference(tokens).logits[:, -1])
        logits = TopKLogitsWarper(top_k or tiny.VOCAB)(None, logits)
        return TopPLogitsWarper(top_p)(None, logits).softmax(dim=-1).double().numpy()

    # The second token is the first that a guess can supply. This drafter always pushes one.
    first = distribution(torch.tensor([[9]]))[0]
    second = first @ distribution(torch.tensor([[9, token] for token in range(tiny.VOCAB)]))
    pushy = ChainProposer(Oracle([int(second.argmax())] * 9, 1))
    draws, counts = 2400, Counter()
    for seeds in np.arange(draws).reshape(-1, 60).tolist():
        requests = [Request([9], 3, Sampling(heat, top_k, top_p, seed=seed)) for seed in seeds]
        counts.update(job.output[1] for job in tiny.run(target, pushy, *requests))
    observed = np.array([counts[token] for token in range(tiny.VOCAB)])
    assert not observed[second == 0].any()
    common = draws * second >= 5
    chi_square = ((observed - draws * second)[common] ** 2 / (draws * second[common])).sum()
    assert chi_square < common.sum() + 4 * np.sqrt(2 * common.sum())


@given(
    sampling=samplings.filter(lambda sampling: not sampling.greedy),
    size=st.sampled_from([7, 300, 5000]),
    spread=st.sampled_from([0.1, 3, 40]),
    position=st.integers(0, 9999),
)
def test_the_sample_is_the_best_of_the_tokens_that_transformers_keeps(
    sampling, size, spread, position
):
    logits = np.float32(np.random.default_rng(position).normal(scale=spread, size=size))
    logits[::3] = -np.inf
    kept = torch.tensor(logits[None]).double() / sampling.temperature
    kept = TopKLogitsWarper(sampling.top_k or size)(None, kept)
    kept = MinPLogitsWarper(sampling.min_p)(None, TopPLogitsWarper(sampling.top_p)(None, kept))
    tokens = np.flatnonzero(kept[0].isfinite())
    for at in range(position, position + 20):
        assert (
            sampling.choose(logits, at)
            == tokens[sampling.perturb(tokens, logits[tokens], at).argmax()]
        )


@given(
    sampling=samplings.filter(lambda sampling: not sampling.greedy), position=st.integers(0, 9999)
)
def test_a_drafter_can_foresee_the_sample(sampling, position):
    logits = np.float32(np.random.default_rng(position).normal(size=500))
    sampling = replace(sampling, top_k=0, top_p=1, min_p=0)
    foreseen = sampling.perturb(np.arange(500), logits, position).argmax()
    assert sampling.choose(logits, position) == foreseen


def test_one_seed_gives_one_text_alone_or_batched(model, drafter_folder):
    requests = [
        Request(tiny.tokens(5 + 70 * seed, seed), 40 - seed, Sampling(0.9, seed=seed))
        for seed in range(5)
    ]
    alone = [tiny.run(model.target, None, request).tokens for request in requests]
    for proposer in (
        None,
        model.proposer(drafter_folder),
        model.proposer(drafter_folder, paper=True),
    ):
        assert [job.tokens for job in tiny.run(model.target, proposer, *requests)] == alone
    reseeded = replace(requests[0], sampling=Sampling(0.9, seed=99))
    assert tiny.run(model.target, None, reseeded).tokens != alone[0]


@each_accuracy
def test_penalties_and_logprobs_see_every_accepted_token(target, reference, accuracy):
    def request():
        rules = [Penalties(PROMPT, 1.3, 0.4, 0.2), Bias({3: 2.0})]
        return Request(PROMPT, 40, rules=rules, top_logprobs=3)

    plain, oracle = oracle_for(target, request(), accuracy)
    job = tiny.run(target, ChainProposer(oracle), request())
    assert (job.tokens, job.logprobs) == (plain.tokens, plain.logprobs)

    with torch.no_grad():
        logits = reference(torch.tensor([job.tokens[:-1]])).logits[0, -1]
    for token in set(job.tokens[:-1]):
        count = job.output[:-1].count(token)
        logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
        logits[token] -= 0.4 * count + 0.2 * (count > 0)
    logits[3] += 2
    values, likeliest = logits.log_softmax(dim=0).topk(3)
    np.testing.assert_allclose(job.logprobs[-1].top, torch.stack([likeliest, values], 1), atol=1e-3)


def test_a_cancelled_or_failing_job_harms_no_other(target):
    class Faulty(Bias):
        def advance(self, token):
            raise RuntimeError("faulty")

    engine, request = Engine(target, EagerTreeProposer(None)), Request(PROMPT, 30)
    kept, cancelled = engine.submit(request), engine.submit(request)
    failed = engine.submit(replace(request, rules=[Faulty({})]))
    engine.step()
    engine.cancel(cancelled)
    while engine.jobs:
        engine.step()
    assert kept.tokens == tiny.run(target, None, request).tokens
    assert (len(cancelled.output), str(failed.error)) == (1, "faulty")


def test_a_cache_that_cannot_grow_ends_only_its_own_job(target):
    engine = Engine(target)
    starved, kept = (engine.submit(Request(PROMPT, 9)) for _ in range(2))
    starved.cache.reserve = lambda slots: np.empty(1 << 60, np.uint8)
    while engine.jobs:
        engine.step()
    assert isinstance(starved.error, MemoryError) and len(kept.output) == 9


def test_a_long_prompt_does_not_hold_up_a_running_job(target):
    engine = Engine(target)
    running = engine.submit(Request(PROMPT, 50))
    engine.step()
    waiting = engine.submit(Request(tiny.tokens(400), 1))
    while not waiting.finish_reason:
        engine.step()
    assert len(running.output) > 5


def test_a_short_prompt_does_not_wait_for_long_ones_nor_starve_them(target, monkeypatch):
    monkeypatch.setattr(target, "max_rows", 20)
    engine = Engine(target)
    first, second, short = (engine.submit(Request(tiny.tokens(n), 1)) for n in (400, 300, 9))
    engine.step()
    assert short.finish_reason and (first.cache.length, second.cache.length) == (10, 1)
    while not first.finish_reason:
        before = first.cache.length
        engine.submit(Request(tiny.tokens(30), 1))
        engine.step()
        assert first.cache.length >= min(before + 10, 400)


def test_a_second_turn_prefills_only_what_is_new_and_drafts_the_same(model, drafter_folder):
    class Recording(ChainProposer):
        def propose(self, jobs, max_rows):
            trees = super().propose(jobs, max_rows)
            proposed.append(trees[0].tokens)
            return trees

    drafter, prefixes = model.drafting.block_source(drafter_folder).drafter, PrefixCache(1 << 24)
    proposed = []
    first = tiny.run(model.target, Recording(drafter), Request(PROMPT * 9, 20), prefixes=prefixes)
    runs = []
    for cache in (None, prefixes):
        proposed = []
        job = tiny.run(
            model.target, Recording(drafter), Request(first.tokens + PROMPT, 20), prefixes=cache
        )
        runs.append((job.tokens, proposed))
    assert runs[0] == runs[1]
    assert job.cached_tokens == len(first.tokens) - 1


@pytest.mark.parametrize(("shared", "seen"), [(360, 168), (200, 8), (100, 0)])
def test_the_prefix_cache_keeps_features_only_from_near_the_end(target, monkeypatch, shared, seen):
    class Windowed(Oracle):
        window = 150

    monkeypatch.setattr("blockdraft.engine.request._REWOUND_ROWS", 30)
    proposer, prefixes = ChainProposer(Windowed([0] * 512, 0)), PrefixCache(1 << 24)
    text, engine = tiny.tokens(400), Engine(target, proposer, prefixes)
    tiny.run(target, proposer, Request(text, 1), prefixes=prefixes)
    job = engine.submit(Request([*text[:shared], tiny.MASK], 1))
    assert job.cached_tokens == shared
    engine.step()
    _, expected = tiny.feed(target, cache := target.new_cache(0), text[:180], Oracle.taps)
    expected = [*expected, *tiny.feed(target, cache, text[180:360], Oracle.taps)[1]]
    kept = np.concatenate(job.features)[:-1]
    assert len(kept) == seen and (kept == np.array(expected)[shared - seen : shared]).all()


def test_the_prefix_cache_stays_within_its_capacity(target):
    prefixes = PrefixCache(target.cache_bytes(150))
    requests = [Request([seed, *PROMPT], 5) for seed in range(9)]
    for request in requests:
        tiny.run(target, None, request, prefixes=prefixes)
        assert 0 < prefixes.size <= prefixes.capacity
    assert tiny.run(target, None, requests[-1], prefixes=prefixes).cached_tokens == len(PROMPT)
    assert tiny.run(target, None, requests[0], prefixes=prefixes).cached_tokens == 0


@pytest.mark.parametrize("prompt", [[], [0] * 512, [tiny.VOCAB], [-1]])
def test_an_impossible_prompt_is_refused(target, prompt):
    with pytest.raises(BlockdraftError, match="prompt"):
        Engine(target).submit(Request(prompt, 1))
