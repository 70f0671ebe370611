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
