"""The relay drafter: training and both back ends agree, and no slot sees ahead."""

import numpy as np
import pytest
import tiny
import torch
from drafters.drafts import drafter_of

from blockdraft import LLM, BlockdraftError
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.eight_bit import in_eight_bits
from blockdraft.engine.propose.chain import ChainProposer
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling
from blockdraft.training.data.corpus import Corpus, Example
from blockdraft.training.model.initial import head_projection
from blockdraft.training.model.relay import RelayStudent
from blockdraft.training.recipe import Recipe

TEXT, ANCHOR = tiny.tokens(260), 250  # More context than one native pass takes.
WINDOW = {"layer_types": ["sliding_attention"] * 2, "use_sliding_window": True, "sliding_window": 9}


def relay_config(width=20, **changes):
    own = {"target_hidden_size": 48, "relay_size": 13, "target_layer_ids": [1, 3], "block_size": 4}
    changes |= {"architectures": ["RelayDraftModel"], "hidden_size": width, "is_causal": True}
    return tiny.drafter_config(own=own, **changes)


def student_and_example(target, path):
    checkpoint = DrafterCheckpoint(path)
    student = RelayStudent(checkpoint.config, target, np.arange(tiny.VOCAB), Recipe())
    student.load_weights(checkpoint.tensors)
    return student, Example(0, 5, np.array(TEXT), np.concatenate(features_of(target)))


def features_of(target):
    cache = target.new_cache(0)
    return [tiny.feed(target, cache, part, (1, 3))[1] for part in (TEXT[:150], TEXT[150:-1])]


def draft_of(model, path, paper=True):
    drafter, (first, rest) = (
        drafter_of(model, path, paper),
        features_of(model.target),
    )
    context = drafter.new_context()
    drafter.extend(context, [first[:30]])
    drafter.draft([context], [TEXT[:31]])
    drafter.extend(context, [first[30:], rest[: ANCHOR - 150]])
    return drafter.draft([context], [TEXT[: ANCHOR + 1]])[0]


@pytest.mark.parametrize("config", [relay_config(), relay_config(48, **WINDOW)])
def test_training_and_decoding_give_the_same_draft_logits(loaded, target, config, tmp_path):
    student, example = student_and_example(target, tiny.save_random_drafter(tmp_path, config))
    states = student.states(example, torch.tensor([7, ANCHOR, 255]))[1][1]
    draft = draft_of(loaded, tmp_path)
    assert draft.depth == len(states) == 4
    for index, expected in enumerate((states @ student.rescoring_head.T).detach().numpy()):
        draft.candidates([TEXT[ANCHOR], *range(index)])  # Another branch changes nothing.
        tokens, logits = draft.candidates(TEXT[ANCHOR : ANCHOR + index + 1])
        assert np.ptp(logits - expected[tokens]) < 1e-3 and expected.argmax() in tokens


@pytest.mark.parametrize("slot", range(4))
def test_no_slot_sees_a_token_after_its_own_predecessor(target, slot, tmp_path):
    student, example = student_and_example(
        target, tiny.save_random_drafter(tmp_path, relay_config())
    )

    def state(first_token, first_feature):
        tokens, features = example.tokens.copy(), example.features.copy()
        tokens[first_token:] = (tokens[first_token:] + 1) % 256
        features[first_feature:] += 1
        changed = example._replace(tokens=tokens, features=features)
        return student.states(changed, torch.tensor([20, 21, 40]))[1][0, slot]

    before = state(len(TEXT), len(TEXT))
    torch.testing.assert_close(state(20 + slot + 1, 20), before, atol=1e-5, rtol=0)
    assert not torch.allclose(state(20 + slot, 20), before, atol=1e-3)
    assert not torch.allclose(state(20 + slot + 1, 19), before, atol=1e-3)


def test_a_contexts_rare_tokens_are_guessed_beside_the_frequent_ones(loaded, target, tmp_path):
    frequent = list(range(0, tiny.VOCAB, 2))
    tiny.save_random_drafter(tmp_path, relay_config(), {"draft_vocabulary": frequent})
    student, example = student_and_example(target, tmp_path)
    state = student.states(example, torch.tensor([ANCHOR]))[1][0, 1]
    expected = (state @ student.rescoring_head.T).detach().numpy()
    tokens, logits = draft_of(loaded, tmp_path, paper=False).candidates(TEXT[ANCHOR : ANCHOR + 2])
    rare = set(tokens.tolist()) - set(frequent)
    assert len(set(tokens)) == len(tokens)
    assert set(TEXT[ANCHOR - 20 : ANCHOR + 1]) - set(frequent) <= rare <= set(TEXT[: ANCHOR + 1])
    assert np.ptp(logits - expected[tokens]) < 0.05 * np.ptp(expected)  # Natively it has 8 bits.


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.8, seed=3)])
def test_the_text_is_that_of_plain_decoding_alone_and_in_a_batch(loaded, sampling, tmp_path):
    tiny.save_random_drafter(tmp_path, relay_config(**WINDOW), {"draft_vocabulary": [*range(99)]})
    requests = [Request(tiny.tokens(length, length), 20, sampling) for length in (1, 40, 17)]
    plain = [job.tokens for job in tiny.run(loaded.target, None, *requests)]
    chains = ChainProposer(drafter_of(loaded, tmp_path))
    for proposer in (loaded.proposer(tmp_path), chains):
        jobs = tiny.run(loaded.target, proposer, *requests)
        assert [job.tokens for job in jobs] == plain
    assert all(job.guesses for job in jobs)


def test_a_narrow_head_keeps_the_directions_that_the_states_use():
    torch.manual_seed(0)
    head, states = torch.randn(99, 32), torch.randn(500, 4) @ torch.randn(4, 32)
    narrow, logits = head @ head_projection(head, states, 4), head @ states.T
    fitted = narrow @ torch.linalg.lstsq(narrow, logits).solution
    assert (fitted - logits).norm() < 0.02 * logits.norm()


def test_a_narrow_drafter_learns_a_sample_by_heart_and_is_stored_in_8_bits(
    train, cli, model, folder, tmp_path
):
    settings = {"answers": 1, "steps": 200, "batch": 1, "anchors": 32, "answer_tokens": 21}
    settings |= {"learning_rate": 0.01, "label_temperature": 0}
    assert train("run", "--arch=relay", width=24, vocabulary=0, **settings)[0] == 0
    (example,) = Corpus(tmp_path / "run/answers").outlines
    prompt = model.tokenizer.decode(example.tokens[: example.prompt_length].tolist())
    llm = LLM(folder, tmp_path / "run", paper=True, threads=1)
    assert llm.generate(prompt, raw=True, max_tokens=21).steps <= 6

    tensors = DrafterCheckpoint(tmp_path / "run").tensors
    assert tensors.nbytes < 1.6 * tensors.elements
    assert "--arch dflash2" in cli("export", tmp_path / "run", "--out", tmp_path / "out")[2]
    assert train("next", "--init", tmp_path / "run", steps=1, learning_rate=1e-9)[0] == 0
    for name in tensors.shapes:
        before, after = (
            tensors.floats(name),
            DrafterCheckpoint(tmp_path / "next").tensors.floats(name),
        )
        assert np.linalg.norm(after - before) <= 0.02 * np.linalg.norm(before) + 1e-6


def test_8_bits_keep_small_columns_and_need_their_scales(tmp_path):
    config = relay_config()
    fc = tiny.drafter_weights(config)["fc.weight"] * np.logspace(-3, 0, 96, dtype=np.float32)
    stored = in_eight_bits({"fc.weight": fc})
    found = DrafterCheckpoint(tiny.save_random_drafter(tmp_path, config, **stored)).tensors
    errors = np.linalg.norm(found.floats("fc.weight") - fc, axis=0)
    assert (errors < 0.02 * np.linalg.norm(fc, axis=0)).all()
    tiny.save_random_drafter(tmp_path, config, **stored | {"fc.weight.row_scales": None})
    with pytest.raises(BlockdraftError, match=r"fc\.weight"):
        DrafterCheckpoint(tmp_path)
