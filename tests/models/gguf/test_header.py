import os
import struct
import time
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

from outlast.common.errors import InvalidInputError
from outlast.models.loading.gguf.header import TENSOR_TYPES, is_gguf, read_header, size_bytes
from tests.support.published import llama_cpp_source

NUMBERS = {"UINT8": 200, "INT8": -3, "UINT16": 60000, "INT16": -300, "UINT32": 2**32 - 1, "INT32": -(2**31)}
NUMBERS |= {"UINT64": 2**63, "INT64": -(2**40), "FLOAT32": 0.1, "FLOAT64": 0.1, "BOOL": True, "STRING": "naïve 🙂"}


def write(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, value in NUMBERS.items():
        writer.add_key_value(name, value, gguf.GGUFValueType[name])
        writer.add_key_value(f"{name}s", [value] * 3, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[name])
    writer.add_tensor("vector", np.ones(7, np.float32))
    writer.add_tensor("stack", np.ones((2, 3, 144), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.add_tensor("matrix", np.ones((4, 8), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_same_as_the_package(path):
    header, reader = read_header(path), gguf.GGUFReader(path)
    plain = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in header.metadata.items()}
    assert plain == {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert {name: (t.offset, t.dtype, t.shape[::-1], size_bytes(t)) for name, t in header.tensors.items()} == {
        t.name: (t.data_offset, t.tensor_type.name, tuple(t.shape), t.n_bytes) for t in reader.tensors
    }


def refusal(path):
    with pytest.raises(InvalidInputError) as raised:
        read_header(path)
    assert str(path) in str(raised.value)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_the_header_is_what_the_package_reads(tmp_path, alignment):
    assert_same_as_the_package(write(tmp_path / "m", alignment))


def test_the_type_codes_are_the_packages():
    assert {kind.value: kind.name for kind in gguf.GGMLQuantizationType}.items() <= TENSOR_TYPES.items()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["llama-spm", "gpt-2"])
def test_a_published_header_is_what_the_package_reads(name):
    assert_same_as_the_package(llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf")


@pytest.mark.slow
def test_the_largest_vocabulary_is_read_quickly():
    path, started = llama_cpp_source() / "models" / "ggml-vocab-gemma-4.gguf", time.thread_time()
    metadata = read_header(path).metadata
    assert time.thread_time() - started < 3  # the package takes over ten times that
    assert (len(metadata["tokenizer.ggml.tokens"]), metadata["tokenizer.ggml.tokens"][2]) == (262144, "<bos>")


def test_a_file_is_known_by_its_first_bytes(tmp_path):
    (tmp_path / "other.gguf").write_text("{}")
    os.mkfifo(tmp_path / "pipe")
    write(tmp_path / "blob")
    assert [name for name in ("blob", "other.gguf", "pipe", "absent", ".") if is_gguf(tmp_path / name)] == ["blob"]


def after(data, name, skipped, fields, *values):
    """Overwrites some fields after a key's or a tensor's name."""
    data = bytearray(data)
    struct.pack_into(f"<{fields}", data, data.index(name) + len(name) + skipped, *values)
    return data


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:-1], "cut short or damaged .* its tensors need"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>\n<html>", "not a GGUF file.*DOCTYP"),
        (lambda data: b"tjgg" + data[4:], "GGML format"),
        (lambda data: after(data, b"GGUF", 0, "I", 1), "version 1,"),
        (lambda data: after(data, b"GGUF", 0, "I", 4), "version 4,"),
        (lambda data: after(data, b"GGUF", 4, "Q", 2**60), "tensors that its header claims"),
        (lambda data: after(data, b"GGUF", 12, "Q", 2**40), "metadata keys that its header claims"),
        (lambda data: after(data, b"STRINGs", 8, "Q", 2**50), "strings in STRINGs"),
        (lambda data: after(data, b"FLOAT32s", 8, "Q", 2**50), "numbers in FLOAT32s"),
        (lambda data: after(data, b"BOOL", 0, "I", 13), "BOOL has the unknown value type 13"),
        (lambda data: data.replace(b"FLOAT64", b"FLOAT32"), "the key FLOAT32 twice"),
        (lambda data: data.replace(b"matrix", b"vector"), "the tensor vector twice"),
        (lambda data: after(data, b"vector", 0, "I", 9), "vector has 9 dimensions"),
        (lambda data: after(data, b"vector", 12, "I", 99), "vector as the unknown type 99"),
        (lambda data: after(data, b"vector", 12, "I", 31), "vector as Q4_0_4_4"),
        (lambda data: after(data, b"stack", 4, "Q", 128), "which Q4_K cannot store"),
        (lambda data: after(data, b"matrix", 4, "Q", 2**62), "its tensors need"),
        (lambda data: after(data, b"matrix", 24, "Q", 64), "matrix overlaps"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, damage, cause):
    (path := tmp_path / "m.gguf").write_bytes(damage(write(path).read_bytes()))
    with pytest.raises(InvalidInputError, match=cause):
        read_header(path)


def test_a_big_endian_file_is_refused(tmp_path):
    assert "big-endian" in refusal(write(tmp_path / "m", endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize(("name", "skipped"), [(b"GGUF", 4), (b"STRING", 4), (b"STRINGs", 8), (b"UINT8s", 8)])
def test_a_count_that_a_huge_file_could_hold_takes_no_memory(tmp_path, name, skipped):
    (path := tmp_path / "m.gguf").write_bytes(after(write(path).read_bytes(), name, skipped, "Q", 1 << 28))
    os.truncate(path, 1 << 34)
    tracemalloc.start()
    try:
        assert "its header claims" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_file_cut_anywhere_is_refused(tmp_path):
    path = write(tmp_path / "m.gguf")
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        assert "cut short" in refusal(path)


def test_random_damage_is_refused_or_leaves_the_tensors_in_the_file(tmp_path):
    rng, path, refused = np.random.default_rng(0), tmp_path / "m.gguf", 0
    data, end = Path(write(path)).read_bytes(), read_header(path).tensors["vector"].offset
    for _ in range(1500):
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[rng.integers(end, size=2)] = rng.choice([0, 1, 9, 10, 255, rng.integers(256)], 2)
        with path.open("r+b") as file:
            file.write(damaged)
        try:
            tensors = read_header(path).tensors.values()
        except InvalidInputError:
            refused += bool(refusal(path))
        else:
            assert all(tensor.offset + size_bytes(tensor) <= len(data) for tensor in tensors)
    assert 500 < refused < 1400
