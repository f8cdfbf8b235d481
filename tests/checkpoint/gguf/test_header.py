"""Split files, and sizes that no file could have."""

import shutil
import struct
import subprocess
import tracemalloc

import pytest
import torch
from support.gguf_writer import write_gguf
from support.tiny import open_path

from gates.checkpoint.architecture import matrix_shapes
from gates.common.errors import InputError

CPU = torch.device("cpu")


def parts_of(folder):
    return sorted(folder.glob("m-0*.gguf"))


@pytest.mark.parametrize("maker", ["gguf", "llama-gguf-split"])
def test_any_part_opens_the_whole(maker, original, tmp_path):
    whole = open_path(path := write_gguf(original, tmp_path / "whole.gguf"))
    if maker == "gguf":
        write_gguf(original, tmp_path / "m.gguf", split=11)
    elif shutil.which(maker):
        options = ["--split-max-tensors", "15", "--no-tensor-first-split"]
        subprocess.run([maker, *options, path, tmp_path / "m"], check=True, capture_output=True)
    else:
        pytest.skip("needs llama.cpp")
    first, _, last = map(open_path, parts_of(tmp_path))
    assert first.fingerprint() == last.fingerprint()
    assert (last.spec, last.vocabulary()) == (whole.spec, whole.vocabulary())
    for module in matrix_shapes(whole.spec):
        assert torch.equal(last.matrix(module, CPU).values, whole.matrix(module, CPU).values)
    data = bytearray((path := parts_of(tmp_path)[-1]).read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    assert open_path(parts_of(tmp_path)[0]).fingerprint() != first.fingerprint()


def test_a_wrong_missing_or_renamed_part_is_named(original, tmp_path):
    write_gguf(original, tmp_path / "m.gguf", split=11)
    first, second, third = parts_of(tmp_path)
    shutil.copy(third, second)
    with pytest.raises(InputError, match=f"{second} is not part 2"):
        open_path(first)
    second.unlink()
    with pytest.raises(InputError, match=f"{second} is missing"):
        open_path(first)
    with pytest.raises(InputError, match="its name does not say so"):
        open_path(first.rename(tmp_path / "other.gguf"))


def header(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def text(name):
    return struct.pack("<Q", len(name)) + name


def f32(name, shape, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, offset)


HOSTILE = {
    "keys": header(0, 1 << 20),
    "tensors": header(1 << 20, 0),
    "values": header(0, 1, text(b"k") + struct.pack("<IIQ", 9, 0, 1 << 28)),
    "bytes": header(0, 1, text(b"k") + struct.pack("<IQ", 8, 1 << 28)),
    "dimensions": header(1, 0, text(b"t") + struct.pack("<I", 1 << 24)),
    "is empty": header(1, 0, f32(b"t", (0, 1 << 40))),
    "ends early": header(1, 0, f32(b"t", (1 << 20, 1 << 20))),
    "reshape": header(1, 0, f32(b"t", (1 << 32, 1 << 32))),
    "overflow": header(1, 0, f32(b"t", (8,), (1 << 64) - 32)),
    "overlap": header(2, 0, f32(b"a", (1 << 26,)) + f32(b"b", (1 << 26,))),
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_a_hostile_size_takes_no_memory(cause, tmp_path):
    with (tmp_path / "a").open("wb") as file:  # Sparse, and long enough to hold what is claimed.
        file.write(HOSTILE[cause])
        file.truncate(300 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=rf"damaged GGUF file \(.*{cause}"):
            open_path(tmp_path / "a")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
