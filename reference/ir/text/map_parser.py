"""The grammar of `affine_map<(loops)[symbols] -> (results)>`."""

from attnladder.reference.ir.core.affine_maps import (
    PRODUCTS,
    SUMS,
    AffineMap,
    Arithmetic,
    ComputedMap,
    Expression,
    Variable,
)
from attnladder.reference.ir.text.lexer import MAX_NESTING, Lexer


def affine_map(lexer: Lexer) -> AffineMap | ComputedMap:
    """What follows the word `affine_map`."""

    def name() -> str:
        return lexer.take("word", "the name of a loop or a symbol").text

    start = lexer.token.offset
    lexer.expect("<")
    loops = lexer.bracketed("(", name)
    symbols = lexer.bracketed("[", name) if lexer.at("[") else []
    variables = {each: Variable("d", at) for at, each in enumerate(loops)}
    variables |= {each: Variable("s", at) for at, each in enumerate(symbols)}
    if len(variables) < len(loops) + len(symbols):
        raise lexer.error("this map gives two of its loops or symbols the same name", start)
    lexer.expect("->")
    results = lexer.bracketed("(", lambda: _Result(lexer, variables).sum())
    lexer.expect(">")
    if symbols or not all(each == 0 or isinstance(each, Variable) for each in results):
        return ComputedMap(len(loops), len(symbols), tuple(results), loop_names=tuple(loops))
    plain = tuple(each.position if isinstance(each, Variable) else None for each in results)
    return AffineMap(len(loops), plain, loop_names=tuple(loops))


class _Result:
    def __init__(self, lexer: Lexer, variables: dict[str, Variable]) -> None:
        self._lexer, self._variables = lexer, variables
        self._operators = 0

    def sum(self) -> Expression:
        left = self._product()
        while self._lexer.at(*SUMS):
            left = Arithmetic(self._operator(), left, self._product())
        return left

    def _product(self) -> Expression:
        left = self._factor()
        while self._lexer.at(*PRODUCTS):
            start = self._lexer.token.offset
            operator, right = self._operator(), self._factor()
            if _has_loop(right) and (operator != "*" or _has_loop(left)):
                reason = f"`{operator}` by a loop is not affine; it takes a number or a symbol"
                raise self._lexer.error(reason, start)
            left = Arithmetic(operator, left, right)
        return left

    def _factor(self) -> Expression:
        lexer = self._lexer
        if lexer.at("-"):
            self._operator()
            negated = self._factor()
            return -negated if isinstance(negated, int) else Arithmetic("*", negated, -1)
        if lexer.accept("("):
            with lexer.nested():
                inner = self.sum()
            lexer.expect(")")
            return inner
        if lexer.token.kind == "integer" and len(lexer.token.text) <= 18:
            return int(lexer.take().text)
        if lexer.token.text not in self._variables:
            raise lexer.expected("one of the map's loops or symbols, or a number")
        return self._variables[lexer.take().text]

    def _operator(self) -> str:
        self._operators += 1  # `a + b + c` is a tree too
        if self._operators > MAX_NESTING:
            raise self._lexer.error(f"this result has more than {MAX_NESTING} operators")
        return self._lexer.take().text


def _has_loop(expression: Expression) -> bool:
    if isinstance(expression, Arithmetic):
        return _has_loop(expression.left) or _has_loop(expression.right)
    return isinstance(expression, Variable) and expression.kind == "d"
