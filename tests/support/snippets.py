"""Functions written as a few lines of MLIR, with their arguments' types taken from arrays.

In a snippet, `%a` is the argument `a`, `A` is its type, and `%y` of type `Y` is the result.
"""

import re

import numpy as np

import attnladder as al
from attnladder.reference.ir.core.types import FLOATS
from attnladder.reference.ir.modules.module_printer import to_text
from support.ir_equality import difference
from support.single_op import f32, tensor_type

X = f32(np.arange(24).reshape(2, 3, 4) * 7 % 11)
M, V = X[0], X[1, 0]


def whole_numbers(*shape):
    return f32(np.random.default_rng(shape).integers(-4, 5, shape))


def updated(array, index, values):
    array = array.copy()
    array[index] = values
    return array


def type_of(value):
    """A Python int is an index, and a NumPy scalar is a scalar."""
    if type(value) is int:
        return "index"
    return tensor_type(value) if isinstance(value, np.ndarray) else tensor_type(value)[7:-1]


def function(body, y, **types):
    """Each of `y` and `types` is a type, or a value of it."""
    types = {name: x if isinstance(x, str) else type_of(x) for name, x in {**types, "y": y}.items()}
    arguments = ", ".join(f"%{name}: {type}" for name, type in types.items() if name != "y")
    before, _, body = body.rpartition("// inside\n")
    text = f"{before}func.func @f({arguments}) -> Y {{\n{body}\nreturn %y : Y\n}}\n"
    return re.sub(r"\b[A-Z]\b", lambda name: types[name[0].lower()], text)


def check(body, y, **arguments):
    """The snippet gives `y`, and is the same function after printing in either form."""
    program = al.parse(function(body, y, **arguments), func="f")
    for generic in (False, True):
        again = al.parse(to_text(program.function, generic=generic), func="f")
        assert difference(program.function, again.function) is None
    y = np.asarray(y)
    for rung in ("interpreter", "exact"):
        (result,) = program.run(*arguments.values(), rung=rung)
        is_float = y.dtype in FLOATS
        assert result.dtype == (np.float64 if is_float and rung == "exact" else y.dtype)
        assert result.shape == y.shape
        if is_float:  # a few steps in f32; cases in narrower types are chosen to be exact
            np.testing.assert_allclose(result.astype(np.float64), y.astype(np.float64), 2.0**-20)
        else:
            assert result.tolist() == y.tolist()


def generic(maps, ins, body, loops="i, j", reduced=""):
    """`linalg.generic` on the arguments named in `ins` and on the out `%o`, all of f32.

    Its region takes `%xa`, `%xb`, ... and `%xo`, and yields `%r`.
    """
    maps = ", ".join(f"affine_map<({loops}) -> ({map})>" for map in maps.split(";"))
    kinds = ('"reduction"' if loop in reduced else '"parallel"' for loop in loops.split(", "))
    operands = f"{', '.join(f'%{name}' for name in ins)} : {', '.join(ins.upper())}"
    return f"""%y = linalg.generic
        {{indexing_maps = [{maps}], iterator_types = [{", ".join(kinds)}]}}
        ins({operands}) outs(%o : O) {{
        ^bb0({", ".join(f"%x{name}: f32" for name in ins + "o")}):
        {body}
        linalg.yield %r : f32
        }} -> O"""
