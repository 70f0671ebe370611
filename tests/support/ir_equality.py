"""Whether two functions are the same IR. It compares the objects, and owes the printer nothing."""

from attnladder.reference.ir.core.attributes import Constant, DenseArray
from attnladder.reference.ir.core.ssa import Function


def difference(first, second):
    """Where they differ in more than the names of values and places in the text, or None."""
    mine, theirs = _facts(first, {}), _facts(second, {})
    for (where, a), (_, b) in zip([*mine, ("end", None)], [*theirs, ("end", None)], strict=False):
        if a != b:
            return f"{where}: {str(a)[:2000]} is not {str(b)[:2000]}"
    return None


def _facts(symbol, numbers):
    if symbol in numbers:
        return
    numbers[symbol] = len(numbers)
    if not isinstance(symbol, Function):
        yield symbol.location, (symbol.name, _plain(symbol.attributes))
        return
    yield symbol.location, (symbol.kind, symbol.name, _plain(symbol.attributes))
    yield symbol.location, symbol.result_types
    yield from _block_facts(symbol.body, symbol.location, numbers)


def _block_facts(block, where, numbers):
    def defined(values):
        numbers.update({value: len(numbers) + at for at, value in enumerate(values)})
        return [value.type for value in values]

    yield where, (defined(block.arguments), [op.name for op in block.ops])
    for op in block.ops:
        where = f"{op.location}: {op.name}"
        yield where, _plain(op.attributes)
        yield where, ([numbers[value] for value in op.operands], len(op.regions))
        for region in op.regions:
            yield from _block_facts(region, where, numbers)
        yield where, defined(op.results)
        if op.symbol is not None:
            yield from _facts(op.symbol, numbers)


def _plain(attribute):
    if isinstance(attribute, Constant):
        if attribute.type.text in ("i1", "i64"):  # MLIR's `3` is `3 : i64`
            return _plain(attribute.data.item())
        data = attribute.data
        stored = data[(*(slice(None if stride else 1) for stride in data.strides), ...)].tobytes()
        splat = stored == stored[: data.itemsize] * (len(stored) // data.itemsize)
        return attribute.type, stored[: data.itemsize] if splat else data.tobytes()
    if isinstance(attribute, dict):
        return {name: _plain(value) for name, value in attribute.items()}
    if isinstance(attribute, DenseArray):
        return attribute.element, list(attribute)
    if isinstance(attribute, list | tuple):
        return [_plain(item) for item in attribute]
    return type(attribute).__name__, attribute
