import os
import zlib
from functools import partial

import pytest


@pytest.fixture
def light_probes(monkeypatch):
    """`check` leaves out its heavy probes, where they are beside the point or too slow."""
    from attnladder import checking

    def light(recipes, contract, seed):
        every = recipes(contract, seed)
        return [recipe for recipe in every if not recipe.shape(contract.limits).is_heavy]

    for name in "recipes", "backward_recipes":
        monkeypatch.setattr(checking, name, partial(light, getattr(checking, name)))


@pytest.fixture
def share_of_probes(monkeypatch, request):
    """`check` runs one probe in so many, and other ones in each test. `ALL_PROBES=1` runs all."""
    from attnladder import checking

    def keep(stride):
        first = zlib.crc32(request.node.name.encode()) % stride

        def some(recipes, contract, seed):
            every = recipes(contract, seed)
            return every if os.environ.get("ALL_PROBES") else every[first::stride]

        for name in "recipes", "backward_recipes":
            monkeypatch.setattr(checking, name, partial(some, getattr(checking, name)))

    return keep


@pytest.fixture
def few_probes(monkeypatch):
    """`check` runs only the probes that have one of these words in their names."""
    from attnladder import checking

    def keep(*words):
        def some(recipes, contract, seed):
            every = recipes(contract, seed)
            return [recipe for recipe in every if any(word in recipe.name for word in words)]

        for name in "recipes", "backward_recipes":
            monkeypatch.setattr(checking, name, partial(some, getattr(checking, name)))

    return keep
