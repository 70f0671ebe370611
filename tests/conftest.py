import pytest


@pytest.fixture
def light_probes(monkeypatch):
    """`check` leaves out its heavy probes, where they are beside the point or too slow."""
    from attnladder import checking

    def light(contract, seed, recipes=checking.recipes):
        every = recipes(contract, seed)
        return [recipe for recipe in every if not recipe.shape(contract.limits).is_heavy]

    monkeypatch.setattr(checking, "recipes", light)
