"""Arrays as people really save them give the right result, or a message that names the cause."""

import os
import zipfile

import numpy as np
import pytest

import attnladder as al
from attnladder.reference.core.files import load_arrays
from attnladder.reference.core.formats import float_dtype
from support.modules import Module

VALUES = np.float32([0, 1, -0.5, 3])


def identity(shape, element):
    module = Module()
    return al.parse(module.text(module.arg(shape, element)))


@pytest.mark.parametrize(
    ("element", "held", "carrier"),
    [
        ("bf16", "bfloat16", "uint16"),
        ("bf16", "bfloat16", "int16"),
        ("f16", "float16", "uint16"),
        ("f32", "bfloat16", "uint16"),
        ("f32", "bfloat16", "int16"),
        ("f8E4M3FN", "float8_e4m3fn", "uint8"),
        ("f8E4M3FNUZ", "float8_e4m3fnuz", "int8"),
        ("f8E5M2", "float8_e5m2", "uint8"),
    ],
)
def test_raw_bits_are_refused_and_the_advice_works(element, held, carrier):
    program, bits = identity((4,), element), VALUES.astype(float_dtype(held)).view(carrier)
    for stored in bits, bits.astype(bits.dtype.newbyteorder()):
        with pytest.raises(TypeError, match=f"arg0 is {carrier}, .* raw bits of {held}\\."):
            program.run(stored)
    (result,) = program.run(bits.view(float_dtype(held)).astype(np.float32))
    assert result.astype(np.float32).tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    ("element", "given"),
    [
        ("bf16", np.int16([0, 1, -2, 100])),
        ("bf16", np.int32([0, 1, -2, 16256])),
        ("f16", np.uint8([0, 1, 2, 255])),
        ("f32", np.int16([0, 1, -300, 30000])),
        ("f8E4M3FN", np.int8([0, 1, -2, 3])),
        ("f8E4M3FN", np.zeros(4, np.uint8)),
        ("si16", np.int16([16256, 16256, 16256, 1])),
    ],
)
def test_integers_that_are_plainly_numbers_are_taken(element, given):
    (result,) = identity((4,), element).run(given)
    assert result.astype(float).tolist() == given.tolist()


def test_a_masked_array_is_refused_if_it_masks_anything():
    program = identity((4,), "f32")
    assert program.run(np.ma.masked_array(VALUES, False))[0].tolist() == VALUES.tolist()
    for method in program.run, program.trace:
        with pytest.raises(TypeError, match="arg0 is a NumPy masked array"):
            method(np.ma.masked_less(VALUES, 0))


@pytest.mark.parametrize("name", ["bf16", "e4m3fn", "e5m2"])
def test_a_narrow_float_saved_by_numpy_says_how_to_save_it(tmp_path, name):
    np.savez(tmp_path / "in.npz", arg0=VALUES.astype(float_dtype(name)))
    with pytest.raises((TypeError, ValueError), match="save bf16 and FP8 as float32"):
        identity((4,), "f32").run(load_arrays(tmp_path / "in.npz")["arg0"])


def test_an_npy_is_told_from_an_npz(tmp_path):
    np.save(tmp_path / "q.npy", VALUES)
    with pytest.raises(ValueError, match=r"q\.npy is an \.npy.*np\.savez"):
        load_arrays(tmp_path / "q.npy")


def test_order_compression_and_a_macs_extras_change_nothing(tmp_path):
    matrix = VALUES.reshape(2, 2)
    np.savez_compressed(path := tmp_path / "in.npz", arg0=np.asfortranarray(matrix.astype(">f4")))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._arg0.npy", b"\0\5\x16\7")
    reader, writer = os.pipe()
    os.write(writer, path.read_bytes())
    os.close(writer)
    for source in path, f"/dev/fd/{reader}":
        (array,) = load_arrays(source).values()
        assert identity((2, 2), "f32").run(array)[0].tolist() == matrix.tolist()
    os.close(reader)
