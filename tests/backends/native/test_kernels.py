import os
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import _kernels
from blockdraft._kernels import Epilogue
from blockdraft.arrays import to_bfloat16, to_float32
from blockdraft.backends.native.linear import Linear
from blockdraft.backends.native.runtime import Runtime

RUNTIMES = [Runtime(2, kernels) for kernels in _kernels.supported_kernels()]
FORMATS = [np.float32, np.float16, to_bfloat16]
each_runtime = pytest.mark.parametrize("runtime", RUNTIMES, ids=lambda r: r.kernels.name)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@each_runtime
@given(
    rows=st.integers(1, 70),
    inputs=st.integers(1, 90),
    outputs=st.integers(1, 70),
    stored=st.sampled_from(FORMATS),
    add=st.booleans(),
)
def test_linear_is_within_its_rounding_bound(runtime, rows, inputs, outputs, stored, add):
    random = np.random.default_rng(0)
    x, bias = (
        np.float32(random.normal(size=(rows, inputs))),
        np.float32(random.normal(size=outputs)),
    )
    weight = stored(np.float32(random.normal(size=(outputs, inputs))))
    out = np.full((rows + 1, outputs + 1), 1 if add else np.nan, np.float32)
    before, program, linear = out.copy(), runtime.program(), Linear.of(runtime, weight, bias)
    linear.record(program, x, out[:, :-1], Epilogue.ADD if add else Epilogue.STORE)
    program.run(rows, [])

    exact = to_float32(weight).astype(np.float64)
    bound = (inputs + 2) * 2.0**-23 * (np.abs(x) @ np.abs(exact).T + np.abs(bias) + 1)
    assert (np.abs(out[:-1, :-1] - (x @ exact.T + bias + add)) <= bound).all()
    np.testing.assert_array_equal(out[-1], before[-1])
    np.testing.assert_array_equal(out[:, -1], before[:, -1])
    np.testing.assert_array_equal(linear.rows(np.arange(outputs)), weight)


@pytest.mark.parametrize(
    "record",
    [
        lambda p, n: p.linear(zeros(2, 5), zeros(1, 4, n), None, zeros(2, n), Epilogue.STORE),
        lambda p, n: p.linear(zeros(2, 4), zeros(1, 4, n), None, zeros(2, n + 1), Epilogue.STORE),
        lambda p, n: p.linear(zeros(2, 4), zeros(1, 4, n), None, zeros(2, n), Epilogue.SWIGLU),
        lambda p, n: p.linear(zeros(2, 4), zeros(1, 4, 3), None, zeros(2, 3), Epilogue.STORE),
        lambda p, n: p.linear(zeros(2, 4), zeros(1, 4, n), zeros(1), zeros(2, n), Epilogue.ADD),
        lambda p, n: p.linear(zeros(2, 4), np.zeros((1, 4, n)), None, zeros(2, n), Epilogue.ADD),
        lambda p, n: p.norm(zeros(2, 4), zeros(3), 1e-6, zeros(2, 4)),
        lambda p, n: p.norm(zeros(2, 8)[:, ::2], zeros(4), 1e-6, zeros(2, 4)),
        lambda p, n: p.norm(np.zeros((2, 4)), zeros(4), 1e-6, zeros(2, 4)),
        lambda p, n: p.copy(zeros(2, 4), zeros(2, 3)),
        lambda p, n: p.copy(zeros(0, 4), zeros(0, 4)),
        lambda p, n: p.convolve(zeros(2, 8), zeros(2, 8), zeros(2, 6), zeros(2, 8), Epilogue.ADD),
        lambda p, n: p.convolve(zeros(2, 8), zeros(0, 8), zeros(2, 4), zeros(2, 8), Epilogue.ADD),
        lambda p, n: p.rotate(zeros(2, 13), zeros(2, 4), 1, 0, None, None, 1e-6),
        lambda p, n: p.rotate(zeros(2, 12), zeros(2, 4), 2, 0, None, None, 1e-6),
        lambda p, n: p.rotate(zeros(2, 12), zeros(2, 4), 1, -1, None, None, 1e-6),
        lambda p, n: p.attend(zeros(2, 12), zeros(2, 4), 0, 0, 0, True),
        lambda p, n: p.attend(zeros(2, 12), zeros(2, 12), 1, 0, 0, True),
        lambda p, n: p.attend(zeros(2, 28), zeros(2, 12), 2, 0, 0, True),
        lambda p, n: p.attend(zeros(2, 12), zeros(2, 4), 1, 0, -1, True),
    ],
)
def test_a_misshapen_operation_raises(record):
    with pytest.raises((ValueError, TypeError)):
        record(RUNTIMES[0].program(), RUNTIMES[0].kernels.panel)


KEYS, VALUES = zeros(1, 2, 1, 4, 32), zeros(1, 2, 1, 32, 32)


@pytest.mark.parametrize(
    ("rows", "segment"),
    [
        (3, (KEYS, VALUES, 0, [-1, 0, 1])),
        (0, (KEYS, VALUES, 0, [])),
        (2, (KEYS, VALUES, 0, [-1])),
        (2, (KEYS, VALUES, 31, [-1, 0])),
        (2, (KEYS, VALUES, -1, [-1, 0])),
        (2, (KEYS, VALUES, 0, [-1, 1])),
        (2, (KEYS, VALUES, 0, [-2, 0])),
        (2, (zeros(1, 1, 1, 4, 32), zeros(1, 1, 1, 32, 32), 0, [-1, 0])),
        (2, (KEYS, zeros(1, 2, 1, 32, 4), 0, [-1, 0])),
        (2, (np.float64(KEYS), VALUES, 0, [-1, 0])),
    ],
)
def test_a_misshapen_pass_raises(rows, segment):
    program = RUNTIMES[0].program()
    program.attend(zeros(2, 12), zeros(2, 4), 1, 1, 0, True)
    program.run(2, [(KEYS, VALUES, 30, [-1, 0])])
    with pytest.raises((ValueError, TypeError)):
        program.run(rows, [segment])


@given(size=st.integers(1, 700), share=st.floats(0, 1), levels=st.sampled_from([3, 10**6]))
def test_the_shortlist_kernels_equal_numpy(size, share, levels):
    random, count = np.random.default_rng(0), max(1, int(share * size))
    values = np.float32(random.integers(levels, size=size) / levels)
    _kernels.find_largest(values, places := np.empty(count, np.int64))
    assert len(set(places)) == count and sorted(values[places]) == sorted(values)[-count:]

    table, scores = np.float32(random.normal(size=(size, 37))), values[places]
    _kernels.rescore(scores, table, places, table[0])
    np.testing.assert_allclose(scores, values[places] + table[places] @ table[0], atol=1e-4)

    shares = _kernels.favourites(places, values[places], scores, 2, [-1, places[0]])
    assert set(shares) == {places[0], *places[np.argsort(scores)[-2:]]}
    expected = [np.exp(x[0]) / np.exp(x).sum() for x in np.float64([values[places], scores])]
    assert shares[places[0]] == pytest.approx(expected, rel=1e-4)

    values[-1] = np.nan
    _kernels.find_largest(values, places)
    assert _kernels.favourites(places, values[places], scores, 2, []) == {}


@pytest.mark.parametrize(
    "call",
    [
        lambda: _kernels.find_largest(zeros(2), np.zeros(3, np.int64)),
        lambda: _kernels.rescore(zeros(1), zeros(2, 3), np.array([-1]), zeros(3)),
        lambda: _kernels.rescore(zeros(1), zeros(2, 3), np.array([0]), zeros(4)),
        lambda: _kernels.favourites(np.arange(2), zeros(2), zeros(1), 1, []),
    ],
)
def test_a_misshapen_shortlist_raises(call):
    with pytest.raises(ValueError):
        call()


def copying(runtime):
    program, x, out = runtime.program(), np.ones((64, 4), np.float32), zeros(64, 4)
    program.copy(x, out)
    return program, out


def test_workers_sleep_when_idle():
    program, _ = copying(Runtime(3))
    program.run(64, [])
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_threads_of_its_own():
    program, out = copying(Runtime(3))
    program.run(1, [])
    if not (child := os.fork()):
        program.run(64, [])
        del program
        os._exit(0 if out.all() else 1)
    assert os.waitpid(child, 0)[1] == 0
