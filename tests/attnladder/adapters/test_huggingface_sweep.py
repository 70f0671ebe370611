"""Every architecture that builds from a tiny configuration matches `eager`, or is refused."""

import collections

import pytest

from attnladder import RefusalError, api
from attnladder.adapters import huggingface
from support import peer
from support.tiny_models import batches, results, tiny_model

torch, transformers = peer("torch"), peer("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def model_names(causal):
    auto = peer("transformers.models.auto.modeling_auto")
    decoders = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    others = {kind: name for kind, name in auto.MODEL_MAPPING_NAMES.items() if kind not in decoders}
    names = (decoders if causal else others).values()
    return sorted({name if isinstance(name, str) else name[0] for name in names})


def outcome(name, causal, calls):
    try:
        model_class = getattr(transformers, name)
        # BERT's kin are causal only if they are told so.
        told = causal and hasattr(model_class.config_class(), "is_decoder")
        changes = {"is_decoder": True} if told else {}
        model = tiny_model(model_class, "eager", **changes)
        inputs = batches(model)
        expected = {key: results(model, batch) for key, batch in inputs.items()}
    except Exception:  # with eager alone: the tiny configuration or the inputs do not suit it
        return "not built"
    if not all(expected.values()):
        return "not built"
    calls.clear()
    try:
        model = tiny_model(model_class, huggingface.register(), **changes)
        found = {key: results(model, batch) for key, batch in inputs.items()}
    except RefusalError:
        return "refused"
    except Exception as error:
        error.add_note(f"in {name}")
        raise
    for key in inputs:
        for ours, theirs in zip(found[key], expected[key], strict=True):
            tolerance = 1e-4 * float(theirs.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True):
                return "wrong"
    return "matches on our kernel" if calls else "matches without calling us"


@pytest.mark.parametrize(("causal", "at_least"), [(True, 140), (False, 140)])
def test_every_architecture(causal, at_least, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    calls, host_call = [], api.host_call
    monkeypatch.setattr(api, "host_call", lambda *args: calls.append(1) or host_call(*args))
    names = collections.defaultdict(list)
    for name in model_names(causal):
        names[outcome(name, causal, calls)].append(name)
    print({verdict: len(each) for verdict, each in names.items()}, "refused:", names["refused"])
    assert names["wrong"] == []
    assert len(names["matches on our kernel"]) >= at_least  # so that it cannot pass by refusing
