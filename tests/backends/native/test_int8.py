import numpy as np
import pytest
import tiny
from backends.native.test_kernels import each_runtime, zeros
from drafters.test_drafters import draft_of, scores_of
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import LLM, BlockdraftError
from blockdraft._kernels import Epilogue
from blockdraft.api.loading import Model, Placement
from blockdraft.backends.native.linear import Linear


def product(runtime, x, weight):
    out, program = zeros(len(x), len(weight)), runtime.program()
    Linear.of(runtime.quantizing(True), weight).record(program, x, out, Epilogue.STORE)
    program.run(len(x), [])
    return out


@each_runtime
@given(rows=st.integers(1, 30), blocks=st.integers(1, 4), outputs=st.integers(1, 70))
def test_whole_numbers_multiply_exactly(runtime, rows, blocks, outputs):
    random = np.random.default_rng(0)
    x, weight = (np.float32(random.integers(-127, 128, (n, 32 * blocks))) for n in (rows, outputs))
    x[:, ::32], weight[:, 1::32] = 127, -127  # Every scale is 1.
    x[0], weight[0] = 127, -127  # What a saturating product would clip.
    np.testing.assert_array_equal(product(runtime, x, weight), x @ weight.T)


@each_runtime
@given(inputs=st.integers(1, 130), size=st.sampled_from([0, 1e-12, 1, 1e12]))
def test_a_product_is_within_half_a_step_of_each_factor(runtime, inputs, size):
    random = np.random.default_rng(0)
    x, weight = (np.float32(size * random.normal(size=(n, inputs))) for n in (7, 40))
    x_step, weight_step = (np.abs(a).max(axis=1, keepdims=True) / 127 for a in (x, weight))
    bound = 0.53 * (x_step * np.abs(weight).sum(axis=1) + (weight_step * np.abs(x).sum(axis=1)).T)
    assert (np.abs(product(runtime, x, weight) - x @ weight.T) <= bound).all()


@each_runtime
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("factor", [0, 1])
def test_a_value_that_is_not_finite_reaches_the_output(runtime, factor, value):
    factors = np.ones((2, 2, 40), np.float32)
    factors[factor, 0, 3] = value
    assert np.isfinite(product(runtime, *factors)).diagonal().tolist() == [False, True]


@each_runtime
def test_misshapen_panels_raise(runtime):
    kernels, program = runtime.kernels, runtime.program()
    panel = np.zeros((1, 1, 34 * kernels.panel), np.int8)
    with pytest.raises(ValueError):
        kernels.pack_int8(zeros(1, kernels.panel, 33), panel)
    with pytest.raises(ValueError):
        program.linear(zeros(2, 33), panel, None, zeros(2, kernels.panel), Epilogue.STORE)


def test_the_quantised_model_is_near_the_original(folder, target):
    quantised = Model.load(folder, Placement(quantize="int8", threads=1)).target
    ours, exact = (tiny.feed(x, x.new_cache(0), tiny.tokens(80))[0] for x in (quantised, target))
    assert 0 < np.std(ours - exact) < 0.06 * np.std(exact)


def test_the_quantised_drafter_is_near_the_original(model, drafter_folder):
    ours, exact = (scores_of(draft_of(model, drafter_folder, paper)) for paper in (False, True))
    assert 0 < np.nanstd(ours - exact) < 0.2 * np.nanstd(exact)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_drafting_keeps_the_quantised_models_text(folder, drafter_folder, temperature):
    plain, drafted = (
        LLM(folder, drafter, quantize="int8", threads=1).generate(
            "Hi", max_tokens=60, temperature=temperature, seed=1
        )
        for drafter in ("none", drafter_folder)
    )
    assert drafted.token_ids == plain.token_ids


@pytest.mark.parametrize(
    "options", [{"quantize": "int4"}, {"quantize": "int8", "backend": "torch"}]
)
def test_quantising_is_never_ignored(folder, options):
    with pytest.raises(BlockdraftError, match="quantize"):
        LLM(folder, **options)
