"""The GGUF container, against the `gguf` package, and damaged in every way."""

import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from blockdraft import BlockdraftError
from blockdraft.formats.gguf.header import TENSOR_TYPES
from blockdraft.formats.gguf.reader import GgufFile, is_gguf

FUZZ_ROUNDS = int(os.environ.get("BLOCKDRAFT_FUZZ_ROUNDS", 1500))
Type = gguf.GGMLQuantizationType
NUMBERS = {"uint8": 200, "int8": -3, "uint16": 60000, "int16": -300, "uint32": 2**31}
NUMBERS |= {"int32": -(2**31), "uint64": 2**63, "int64": -(2**40), "float32": 0.25}
NUMBERS |= {"float64": 0.1, "bool": True, "string": "žluť 🐎"}
ARRAYS = {"words": ["a", "", "東京"], "scores": [0.5, -1.0], "flags": [True, False], "ids": [1, -2]}


def write(path, types=(Type.F32, Type.Q4_K, Type.Q8_0), alignment=None, **options):
    """Returns the bytes of each tensor."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind, value in NUMBERS.items():
        getattr(writer, f"add_{kind}")(kind, value)
    for key, values in ARRAYS.items():
        writer.add_array(key, values)
    tensors = {}
    for number, kind in enumerate(types):
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        shape = [(3,), (), (2, 3)][number % 3] + (256 // weights * size,)
        tensors[kind.name] = np.random.default_rng(number).integers(0, 256, shape, np.uint8)
        writer.add_tensor(kind.name, tensors[kind.name], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors


def assert_holds(file, tensors):
    assert file.types == {name: name for name in tensors}
    assert file.shapes == {name: (*data.shape[:-1], 256) for name, data in tensors.items()}
    for name, data in tensors.items():
        np.testing.assert_array_equal(file.raw(name), data, strict=True)
        assert not file.raw(name).flags.writeable
    assert file.metadata.items() >= (NUMBERS | ARRAYS).items()


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_every_type_of_tensor_and_value_is_read(tmp_path, alignment):
    types = [kind for kind in Type if kind != Type.Q8_1]  # Some releases have its size wrong.
    tensors = write(path := tmp_path / "sha256-1234", types, alignment)
    assert is_gguf(path)
    assert_holds(GgufFile(path), tensors)
    assert {kind.value for kind in Type} <= set(TENSOR_TYPES)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_opens_a_split_model(tmp_path, small_first_shard):
    tensors = write(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=small_first_shard)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 2 + small_first_shard
    for part in parts:
        file = GgufFile(part)
        assert file.files == parts
        assert_holds(file, tensors)


def test_faults_of_split_models_are_named(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    third.write_bytes(second.read_bytes())
    with pytest.raises(BlockdraftError, match="not part 3"):
        GgufFile(first)
    renamed = second.rename(tmp_path / "model.gguf")
    with pytest.raises(BlockdraftError, match=r"00002-of-00003\.gguf is missing"):
        GgufFile(first)
    with pytest.raises(BlockdraftError, match="one of 3 parts"):
        GgufFile(renamed)


@pytest.mark.parametrize("contents", [b"", b"GG", b"<!doctype html>", b"version https://git-lfs"])
def test_other_files_are_not_gguf(tmp_path, contents):
    for name in ("page", "model.gguf"):
        (tmp_path / name).write_bytes(contents)
    assert not any(is_gguf(tmp_path / name) for name in ("page", "absent.gguf", "."))
    assert is_gguf(tmp_path / "model.gguf")
    with pytest.raises(BlockdraftError, match="not a GGUF file"):
        GgufFile(tmp_path / "model.gguf")


def test_other_versions_and_types_are_named(tmp_path):
    write(path := tmp_path / "m.gguf")
    data = path.read_bytes()
    kind = data.index(b"Q4_K") + 4 + 4 + 8
    for at, value, words in [(4, 1, "version 1"), (4, 3 << 24, "big-endian"), (kind, 202, "202")]:
        path.write_bytes(data[:at] + struct.pack("<I", value) + data[at + 4 :])
        with pytest.raises(BlockdraftError, match=words):
            GgufFile(path)


def test_every_truncation_is_refused(tmp_path):
    write(path := tmp_path / "m.gguf")
    for size in reversed(range(4, path.stat().st_size - 32)):  # The last bytes are padding.
        os.truncate(path, size)
        with pytest.raises(BlockdraftError, match="truncated"):
            GgufFile(path)


@pytest.mark.parametrize("kind", [0, 8])
def test_a_count_that_a_large_file_could_hold_allocates_nothing(tmp_path, kind):
    path = tmp_path / "m.gguf"
    path.write_bytes(struct.pack("<4sIQQQ1sIIQ", b"GGUF", 3, 0, 1, 1, b"k", 9, kind, 10**7))
    os.truncate(path, 2**28)
    with pytest.raises(BlockdraftError, match="claims more than"):
        GgufFile(path)


def test_fuzzed_headers_open_whole_or_get_one_line(tmp_path):
    write(path := tmp_path / "m.gguf", alignment=32)
    sound, chance = path.read_bytes(), random.Random(0)
    header_size = gguf.GGUFReader(path).data_offset
    extremes = [0, 1, 8, 9, 255, 2**16, 2**22 - 99, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64 - 1]
    refused = 0
    tracemalloc.start()
    for _ in range(FUZZ_ROUNDS):
        data = bytearray(sound)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(header_size)
            new = chance.choice([chance.randbytes(1), struct.pack("<Q", chance.choice(extremes))])
            data[at : at + chance.choice([len(new)] * 6 + [0, 5])] = new
        path.write_bytes(data)
        try:
            file = GgufFile(path)
        except BlockdraftError as error:
            refused += 1
            assert str(error).isprintable() and len(str(error)) < 500
        else:
            assert sum(len(file.raw(name).tobytes()) for name in file.shapes) < len(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < refused < FUZZ_ROUNDS and peak < 2**22
