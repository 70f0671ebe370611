"""Choosing numbers that meet a set of constraints, by following each choice through them."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from attnladder.reference.core.errors import AttnladderError
from attnladder.reference.ir.errors import Invalid

Term = Hashable  # an int stands for itself, and anything else is an unknown

SEARCH = 4096  # how far from the preferred number a choice may lie


class Rule(NamedTuple):
    """`function` gives the outputs from the inputs, or raises `Invalid` if they cannot be."""

    inputs: Sequence[Term]
    outputs: Sequence[Term]
    function: Callable[..., Iterable[int]]


class Solver:
    def __init__(self) -> None:
        self._known: dict[Term, int] = {}
        self._equals: dict[Term, list[Term]] = defaultdict(list)
        self._readers: dict[Term, list[Rule]] = defaultdict(list)
        self._computed: set[Term] = set()  # the outputs of rules, and whatever equals one
        self._stuck = False  # after one search in vain, no other can save the run

    def __getitem__(self, term: Term) -> int | None:
        return term if isinstance(term, int) else self._known.get(term)

    def equate(self, first: Term, *others: Term) -> None:
        for other in others:
            for one, two in ((first, other), (other, first)):
                if not isinstance(one, int):
                    self._equals[one].append(two)
                if one in self._computed:
                    self._mark_computed(two)
                if (number := self[one]) is not None:
                    self._try([(two, number)])

    def add(self, rule: Rule, *, computes: bool = True) -> None:
        """A rule that only inverts another does not make its outputs wait, as `computes` does."""
        for term in rule.inputs:
            self._readers[term].append(rule)
        for term in rule.outputs if computes else ():
            self._mark_computed(term)
        with contextlib.suppress(AttnladderError):
            self._try(self._consequences(rule))

    def insist(self, unknowns: Sequence[Term], numbers: Sequence[int]) -> None:
        """If these do not fit, the interpreter will say which op objects."""
        for term, number in zip(unknowns, numbers, strict=True):
            if not self._try([(term, number)]):
                self._known[term] = number

    def choose(self, unknowns: Iterable[Term], preferred: int) -> None:
        """Give each the nearest number that fits. Those that follow from others come last."""
        for term in sorted(unknowns, key=lambda term: term in self._computed):
            if self[term] is None and not self._try([(term, preferred)]):
                around = (preferred + sign * step for step in range(1, SEARCH) for sign in (1, -1))
                nearest = (number for number in around if number > 0)
                self._stuck = self._stuck or not any(self._try([(term, n)]) for n in nearest)
                self._known.setdefault(term, preferred)

    def _mark_computed(self, term: Term) -> None:
        pending = [term]
        while pending:
            if not isinstance(term := pending.pop(), int) and term not in self._computed:
                self._computed.add(term)
                pending += self._equals[term]

    def _consequences(self, rule: Rule) -> list[tuple[Term, int]]:
        numbers = [self[term] for term in rule.inputs]
        if None in numbers:
            return []
        return list(zip(rule.outputs, rule.function(*numbers), strict=True))

    def _try(self, pending: list[tuple[Term, int]]) -> bool:
        """Take these numbers and all that follows from them, or nothing if there is a conflict."""
        before = len(self._known)
        try:
            while pending:
                term, number = pending.pop()
                if self[term] is None:
                    self._known[term] = number
                    pending += [(other, number) for other in self._equals[term]]
                    for rule in self._readers[term]:
                        pending += self._consequences(rule)
                elif self[term] != number:
                    raise Invalid
        except AttnladderError:
            while len(self._known) > before:
                self._known.popitem()
            return False
        return True
