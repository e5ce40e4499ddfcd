"""The int8 screen must find the very token that the whole head gives."""

import numpy as np
import pytest
import tiny
from backends.native.test_kernels import FORMATS, each_runtime, zeros
from hypothesis import given
from hypothesis import strategies as st

from blockdraft._kernels import Screen
from blockdraft.api.loading import Model, Placement
from blockdraft.backends.native import precision
from blockdraft.backends.native.packing import pack
from blockdraft.engine.protocols import Segment
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling
from blockdraft.engine.tree import Tree
from blockdraft.formats.safetensors import Tensors
from blockdraft.formats.weights import Weight


def choices(runtime, x, weight):
    """For each row of `x`: by the screen, by the exact product, and by the estimates alone."""
    exact, coarse = (pack(runtime, Weight.of(weight), kind) for kind in (None, "int8"))
    program, (logits, estimates) = runtime.program(), zeros(2, len(x), len(weight))
    program.linear(x, [exact], logits)
    program.linear(x, [coarse], estimates)
    program.run(len(x), [])
    screen = Screen(exact, coarse)
    return (
        [screen.argmax(*row) for row in zip(x, estimates, strict=True)],
        np.where(np.isfinite(logits.max(axis=1)), logits.argmax(axis=1), -1).tolist(),
        estimates.argmax(axis=1).tolist(),
    )


@each_runtime
@given(
    inputs=st.integers(1, 100),
    outputs=st.integers(1, 300),
    stored=st.sampled_from(FORMATS),
    likeness=st.sampled_from([0, 1e-6, 0.003, 1]),
    size=st.sampled_from([0, 1e-40, 1e-20, 1, 1e20, 1e38]),
)
def test_ties_and_near_ties_fall_the_same_way(runtime, inputs, outputs, stored, likeness, size):
    random = np.random.default_rng(0)
    weight = random.normal(size=inputs) + likeness * random.normal(size=(outputs, inputs))
    x = np.float32(size * random.uniform(-1, 1, size=(20, inputs)) ** 5)
    screened, exact, _ = choices(runtime, x, stored(np.float32(weight)))
    assert screened == exact


@each_runtime
def test_the_winner_is_found_when_all_its_weights_round_down(runtime):
    weight, x = zeros(200, 32), np.full((1, 32), 127, np.float32)
    weight[3, :] = 0.39
    weight[150, 0], weight[150, 1:], x[0, 0] = 127, 0.4, 0
    assert choices(runtime, x, weight) == ([150], [150], [3])


@each_runtime
def test_the_winner_is_found_when_all_its_inputs_round_down(runtime):
    weight, x = zeros(200, 32), np.full((1, 32), 0.49, np.float32)
    weight[150, 1:] = 127
    weight[3, 0], x[0, 0] = 15, 127
    assert choices(runtime, x, weight) == ([150], [150], [3])


@each_runtime
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("factor", [0, 1])
def test_values_that_are_not_finite_have_the_same_effect(runtime, factor, value):
    x, weight = factors = np.float32(np.random.default_rng(0).normal(size=(2, 100, 40)))
    factors[factor, 50, 3] = value
    screened, exact, _ = choices(runtime, x, weight)
    assert screened == exact
    assert -1 in screened


@each_runtime
def test_misshapen_arguments_raise(runtime):
    exact, coarse = (pack(runtime, Weight.of(zeros(70, 40)), kind) for kind in (None, "int8"))
    narrow = pack(runtime, Weight.of(zeros(70, 30)), "int8")
    for first, second in [(exact, exact), (coarse, coarse), (exact, narrow)]:
        with pytest.raises(ValueError):
            Screen(first, second)
    for inputs, outputs in [(39, 70), (40, 200), (40, 0)]:
        with pytest.raises(ValueError):
            Screen(exact, coarse).argmax(zeros(inputs), zeros(outputs))


def test_a_pass_is_screened_only_if_it_is_greedy_throughout(target):
    trees = [Tree.chain(part) for part in (tiny.tokens(50)[:20], tiny.tokens(50)[20:])]

    def verify(*samplings):
        pairs = zip(trees, samplings, strict=True)
        return target.verify([Segment(target.new_cache(64), t, 15, s) for t, s in pairs], ())

    whole = [output.logits.argmax(axis=1).tolist() for output in verify(None, None)]
    screened = verify(Sampling(), Sampling())
    assert [[output.choose(row) for row in range(15)] for output in screened] == whole
    for other in (None, Sampling(0.7)):
        assert not any(output.choose for output in verify(Sampling(), other))


def test_log_probabilities_come_from_the_whole_head(target):
    prompt = tiny.tokens(10)
    logits, _ = tiny.feed(target, target.new_cache(0), prompt, ())
    job = tiny.run(target, None, Request(prompt, 1, top_logprobs=0))
    exact = -np.log(np.exp(logits[-1] - logits[-1].max()).sum())
    assert job.logprobs[0].logprob == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(("memory", "screens"), [(1.2, False), (3, True)])
def test_a_model_that_only_just_fits_gets_no_screen(folder, monkeypatch, memory, screens):
    monkeypatch.setattr(precision, "available_memory", lambda: memory * Tensors(folder).nbytes)
    segment = Segment(None, Tree(1), 1, Sampling())
    assert Model.load(folder, Placement("native")).target.head.screens([segment]) == screens
