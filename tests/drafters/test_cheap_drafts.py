"""What the native back end leaves out of a published drafter's work, and what it must not."""

import string

import numpy as np
import pytest
import tiny
from drafters.drafts import DSPARK, TEXT, authors_scores, draft_of, scores_of
from drafters.test_layouts import assert_agree, tables_of

from blockdraft.backends.native import backbone, packing, store
from blockdraft.drafters.rare import RareTokens
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling

FREQUENT, RARE = 53, [100, 130, 190, 250]
USUAL_TEXT = [token % FREQUENT for token in TEXT[:-4]] + RARE


def listed(scores):
    return set(np.flatnonzero(np.isfinite(scores).any(axis=0)).tolist())


@pytest.mark.parametrize("own_head", [False, True])
def test_the_head_is_the_frequent_tokens_and_those_of_the_text(
    model, reference, unquantised, own_head, tmp_path
):
    own = tables_of(reference) if own_head else {}
    path = tiny.save_random_drafter(tmp_path, tiny.drafter_config(**DSPARK), **own)
    trimmed, whole = (scores_of(draft_of(model, path, x, text=USUAL_TEXT)) for x in (False, True))
    characters = model.tokenizer.encode_text(string.printable)
    assert listed(trimmed) == {*range(FREQUENT), *RARE, *characters}
    assert_agree(trimmed, whole)


def test_a_rare_token_is_listed_where_it_ranks_among_the_frequent(model, unquantised, tmp_path):
    path = tiny.save_random_drafter(tmp_path, tiny.drafter_config())
    trimmed = scores_of(draft_of(model, path, paper=False, text=USUAL_TEXT))
    frequent, rare = np.hsplit(trimmed, [FREQUENT])
    assert np.isfinite(rare).any() and np.isnan(trimmed[:, RARE]).any()
    assert not (rare < np.nanmin(frequent, axis=1, keepdims=True)).any()


def test_a_text_of_rare_tokens_gets_the_whole_head(model, reference, unquantised, tmp_path):
    path = tiny.save_random_drafter(tmp_path, tiny.drafter_config(True))
    scores = scores_of(draft_of(model, path, paper=False))
    np.testing.assert_allclose(scores, authors_scores(path, reference), atol=1e-3)


def test_misses_are_forgotten_and_repeats_are_not_misses():
    rare = RareTokens(np.arange(900) >= 100, lambda tokens: np.float32(tokens)[:, None], 50)
    rare.note(range(100, 900))
    assert rare.miss_rate > 0.99
    rare.note([1, 899, 850] * 200)
    assert rare.miss_rate < 0.01
    assert rare.tokens.tolist() == rare.rows[:, 0].tolist() == [*range(850, 900)]


def test_a_head_that_is_not_the_targets_stays_whole(model, reference, unquantised, tmp_path):
    own = {"lm_head.weight": tables_of(reference)["lm_head.weight"][::-1]}
    path = tiny.save_random_drafter(tmp_path, tiny.drafter_config(), **own)
    default, paper = (scores_of(draft_of(model, path, x, text=USUAL_TEXT)) for x in (False, True))
    np.testing.assert_allclose(default, paper, atol=1e-4)


def test_the_markov_head_can_lift_any_token_onto_the_shortlist(model, unquantised, tmp_path):
    config = tiny.drafter_config(own={"selector_top_k": 3}, **DSPARK)
    name = "markov_head.markov_w2.weight"
    path = tiny.save_random_drafter(
        tmp_path, config, **{name: 50 * tiny.drafter_weights(config)[name]}
    )
    default, paper = (draft_of(model, path, x) for x in (False, True))
    for parent in range(5):
        (few, some), (every, all_) = (x.candidates([TEXT[-1], parent]) for x in (default, paper))
        assert len(few) == 3 and few[some.argmax()] == every[all_.argmax()]


@pytest.mark.parametrize("second", [False, True])
def test_a_shorter_block_is_the_authors_at_that_size(model, reference, second, tmp_path):
    whole = tiny.save_random_drafter(tmp_path / "whole", tiny.drafter_config(second))
    short = tiny.save_random_drafter(tmp_path / "short", tiny.drafter_config(second, block_size=4))
    scores = scores_of(draft_of(model, whole, depth=3))
    np.testing.assert_allclose(scores, authors_scores(short, reference), atol=1e-3)


def test_a_large_drafter_has_four_bits_and_is_fitted_once(model, monkeypatch, tmp_path):
    monkeypatch.setenv("BLOCKDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backbone, "LARGE_DRAFTER", 0)
    monkeypatch.setattr(store, "_SMALLEST", 0)
    fitted, pack = [], packing._pack
    monkeypatch.setattr(packing, "_pack", lambda *x: fitted.append(x[2]) or pack(*x))
    path = tiny.save_random_drafter(tmp_path / "drafter", tiny.drafter_config())

    def launch():
        fitted.clear()
        return scores_of(draft_of(model, path, paper=False)), set(fitted) - {None}

    (first, formats), (second, more) = launch(), launch()
    assert (formats, more) == ({"int4"}, set())
    np.testing.assert_array_equal(first, second)
    errors = first - scores_of(draft_of(model, path))
    assert 0 < np.nanmean(abs(errors)) < 0.1 * np.nanmean(first)
    tiny.edit_json(path / "config.json", rope_is_neox_style=False)  # It reorders rows.
    assert launch()[1] == {"int4"}


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8, seed=3)])
def test_the_text_is_that_of_plain_decoding_with_either_head(model, sampling, tmp_path):
    tiny.save_random_drafter(tmp_path, tiny.drafter_config(block_size=16, **DSPARK))
    requests = [Request(prompt, 30, sampling) for prompt in (USUAL_TEXT, [1])]
    jobs = tiny.run(model.target, model.proposer(tmp_path), *requests)
    assert any(job.guesses for job in jobs)
    assert [x.tokens for x in jobs] == [x.tokens for x in tiny.run(model.target, None, *requests)]
