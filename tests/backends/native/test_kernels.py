import os
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockdraft import _kernels
from blockdraft._kernels import Epilogue, PackedMatrix
from blockdraft.arrays import to_bfloat16, to_float32
from blockdraft.backends.native.packing import pack
from blockdraft.backends.native.runtime import Runtime
from blockdraft.formats.weights import Weight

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
    x = np.float32(random.normal(size=(rows, inputs)))
    weight = stored(np.float32(random.normal(size=(outputs, inputs))))
    out = np.full((rows + 1, outputs + 1), 1 if add else np.nan, np.float32)
    before, program = out.copy(), runtime.program()
    matrix = pack(runtime, Weight.of(weight))
    program.linear(x, [matrix], out[:, :-1], Epilogue.ADD if add else Epilogue.STORE)
    program.run(rows, [])

    exact = to_float32(weight).astype(np.float64)
    bound = (inputs + 2) * 2.0**-23 * (np.abs(x) @ np.abs(exact).T + 1)
    assert (np.abs(out[:-1, :-1] - (x @ exact.T + add)) <= bound).all()
    np.testing.assert_array_equal(out[-1], before[-1])
    np.testing.assert_array_equal(out[:, -1], before[:, -1])
    np.testing.assert_array_equal(Weight.of(weight).floats(), exact)


def matrix(outputs, inputs, runtime=RUNTIMES[0]):
    return pack(runtime, Weight.of(zeros(outputs, inputs)))


def rotate(program, width, place, angles=4):
    program.rotate(zeros(2, width), place, zeros(2, angles), None, None, None, 1e-6)


def attend(program, width, place, out, window=0):
    program.attend(
        zeros(2, width), place, zeros(2, out), window=window, causal=True, scale=1, cap=0
    )


def delta(program, qkv=14, gates=4, key_heads=1):
    arrays = zeros(2, qkv), zeros(2, gates), zeros(2), zeros(2), zeros(2, 8)
    program.delta(*arrays, key_heads=key_heads, tiled=False)


def experts(program, count=2, chosen=1, inner=3):
    weights = [matrix(2 * KERNELS.panel, inputs) for inputs in (4, 4, 3)]
    arrays = zeros(2, 4), zeros(2, count), weights, zeros(2, 4), Epilogue.SWIGLU
    program.experts(*arrays, inner=inner, chosen=chosen, renormalise=True, scales=None)


KERNELS = RUNTIMES[0].kernels
PANEL = np.zeros((1, KERNELS.panel_bytes("Q4_0", 32)), np.uint8)
ROWS = np.zeros((KERNELS.panel, 18), np.uint8)


@pytest.mark.parametrize(
    "record",
    [
        lambda p: p.linear(zeros(2, 5), [matrix(3, 4)], zeros(2, 3)),
        lambda p: p.linear(zeros(2, 4), [matrix(3, 4)], zeros(2, 4)),
        lambda p: p.linear(zeros(2, 4), [matrix(3, 4)] * 2, zeros(2, 5)),
        lambda p: p.linear(zeros(2, 4), [], zeros(2, 3)),
        lambda p: p.linear(zeros(2, 4), [matrix(3, 4)], zeros(2, 3), Epilogue.SWIGLU),
        lambda p: p.linear(zeros(2, 4), [matrix(2, 4), matrix(3, 4)], zeros(2, 3), Epilogue.GEGLU),
        lambda p: PackedMatrix(KERNELS, "Q4_0", 1, 64, PANEL),
        lambda p: PackedMatrix(KERNELS, "Q4_0", 99, 32, PANEL),
        lambda p: PackedMatrix(KERNELS, "TQ1_0", 1, 32, PANEL),
        lambda p: PackedMatrix(KERNELS, "Q4_0", 1, 32, PANEL, zeros(1)),
        lambda p: PackedMatrix(KERNELS, "Q4_0", 1, 32, PANEL).pack(1, ROWS, zeros(32)),
        lambda p: PackedMatrix(KERNELS, "Q4_0", 1, 32, PANEL).pack(0, ROWS[1:], zeros(32)),
        lambda p: PackedMatrix(KERNELS, "Q4_0", 1, 31, PANEL).pack(0, ROWS, zeros(31)),
        lambda p: PackedMatrix(KERNELS, "Q4_0", 1, 32, PANEL).pack(0, ROWS, zeros(3)),
        lambda p: KERNELS.unpack("Q4_0", ROWS, zeros(len(ROWS), 64)),
        lambda p: KERNELS.unpack("Q4_0", ROWS, zeros(99, 32)),
        lambda p: KERNELS.unpack("int8", np.zeros((1, 4), np.uint8), zeros(1, 1)),
        lambda p: p.norm(zeros(2, 4), zeros(3), 1e-6, zeros(2, 4)),
        lambda p: p.norm(zeros(2, 8)[:, ::2], zeros(4), 1e-6, zeros(2, 4)),
        lambda p: p.norm(np.zeros((2, 4)), zeros(4), 1e-6, zeros(2, 4)),
        lambda p: p.copy(zeros(2, 4), zeros(2, 3)),
        lambda p: p.copy(zeros(0, 4), zeros(0, 4)),
        lambda p: p.convolve(zeros(2, 8), zeros(2, 8), zeros(2, 6), zeros(2, 8), Epilogue.ADD),
        lambda p: p.convolve(zeros(2, 8), zeros(0, 8), zeros(2, 4), zeros(2, 8), Epilogue.ADD),
        lambda p: p.gate(zeros(2, 4), zeros(2, 3), zeros(2, 4)),
        lambda p: p.filter(zeros(2, 4), zeros(3, 5), None, zeros(2, 4)),
        lambda p: p.filter(zeros(2, 4), zeros(0, 4), None, zeros(2, 4)),
        lambda p: delta(p, qkv=13),
        lambda p: delta(p, gates=3),
        lambda p: delta(p, key_heads=3),
        lambda p: experts(p, count=3),
        lambda p: experts(p, chosen=3),
        lambda p: experts(p, inner=4),
        lambda p: rotate(p, 13, (0, 0, 1, 4)),
        lambda p: rotate(p, 12, (0, 0, 2, 4)),
        lambda p: rotate(p, 12, (0, -1, 1, 4)),
        lambda p: rotate(p, 12, (-1, 0, 1, 4)),
        lambda p: rotate(p, 12, (0, 0, 1, 4), angles=6),
        lambda p: attend(p, 12, (0, 0, 0, 4), 4),
        lambda p: attend(p, 12, (0, 0, 1, 4), 12),
        lambda p: attend(p, 28, (0, 0, 2, 4), 12),
        lambda p: attend(p, 12, (0, 0, 1, 4), 4, window=-1),
    ],
)
def test_a_misshapen_operation_raises(record):
    with pytest.raises((ValueError, TypeError)):
        record(RUNTIMES[0].program())


KEYS, VALUES = zeros(1, 2, 1, 4, 32), zeros(1, 2, 1, 32, 32)
CACHE = [(KEYS, VALUES)]


@pytest.mark.parametrize(
    ("rows", "sequence"),
    [
        (3, (CACHE, 0, [-1, 0, 1])),
        (0, (CACHE, 0, [])),
        (2, (CACHE, 0, [-1])),
        (2, (CACHE, 31, [-1, 0])),
        (2, (CACHE, -1, [-1, 0])),
        (2, (CACHE, 0, [-1, 1])),
        (2, (CACHE, 0, [-2, 0])),
        (2, ([], 0, [-1, 0])),
        (2, ([(zeros(1, 1, 1, 4, 32), zeros(1, 1, 1, 32, 32))], 0, [-1, 0])),
        (2, ([(KEYS, zeros(1, 2, 1, 32, 4))], 0, [-1, 0])),
        (2, ([(KEYS, KEYS)], 0, [-1, 0])),
        (2, ([(np.float64(KEYS), VALUES)], 0, [-1, 0])),
    ],
)
def test_a_misshapen_pass_raises(rows, sequence):
    program = RUNTIMES[0].program()
    attend(program, 12, (0, 1, 1, 4), 4)
    program.run(2, [(CACHE, 30, [-1, 0], None)])
    with pytest.raises((ValueError, TypeError)):
        program.run(rows, [(*sequence, None)])


@pytest.mark.parametrize(
    "change",
    [{0: zeros(5)}, {1: zeros(1, 5)}, {1: zeros(0, 72)}, {2: [1]}, {2: [-1]}, {3: 3}, {3: -1}],
)
def test_a_misshapen_state_raises(change):
    program = RUNTIMES[0].program()
    delta(program)
    experts(program)
    state, entry = program.state_floats
    right = {0: zeros(state), 1: zeros(1, entry), 2: [0], 3: 1}
    program.run(2, [(CACHE, 0, [-1, 0], tuple(right.values()))])
    for parents, wrong in [([-1, 0], right | change), ([-1, -1], right)]:
        with pytest.raises(ValueError):
            program.run(2, [(CACHE, 0, parents, tuple(wrong.values()))])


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
        lambda: _kernels.keep_rows(KEYS, KEYS, 0, [1]),
        lambda: _kernels.keep_rows(KEYS[:0], VALUES[:0], 0, [1]),
        lambda: _kernels.keep_rows(KEYS, VALUES[:, :1], 0, [1]),
        lambda: _kernels.keep_rows(KEYS, VALUES, 0, [-1]),
        lambda: _kernels.sample(zeros(2), 2, 1, 0, 1, 0, 0, 0),
        lambda: _kernels.find_largest(zeros(2), np.zeros(3, np.int64)),
        lambda: _kernels.rescore(zeros(1), zeros(2, 3), np.array([-1]), zeros(3)),
        lambda: _kernels.rescore(zeros(1), zeros(2, 3), np.array([0]), zeros(4)),
        lambda: _kernels.favourites(np.arange(2), zeros(2), zeros(1), 1, []),
    ],
)
def test_a_misshapen_call_raises(call):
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


@pytest.mark.skipif(os.name == "nt", reason="has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_threads_of_its_own():
    program, out = copying(Runtime(3))
    program.run(1, [])
    if not (child := os.fork()):
        program.run(64, [])
        del program
        os._exit(0 if out.all() else 1)
    assert os.waitpid(child, 0)[1] == 0
