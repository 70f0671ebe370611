"""An attention back end for Hugging Face `transformers`.

The rule is to do what `eager` does, since every model is written for it, or else to refuse.
"""

import inspect
import sys
import warnings
from functools import cache, partial, wraps
from typing import Any, NoReturn

from attnladder import frameworks
from attnladder.adapters.adapted import refuse_dropout
from attnladder.reference.core.errors import RefusalError

__all__ = ["register"]

NAME = "attnladder"
_ADVICE = "use attn_implementation='eager'"
# The keywords of a model's eager attention that we carry out. A window is in the mask as well.
_UNDERSTOOD = {"softcap", "position_bias", "s_aux", "sinks", "sliding_window"}


def register() -> str:
    """Make `attn_implementation="attnladder"` known to `transformers`, and return that name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from attnladder.adapters.huggingface_mask import make_mask

    AttentionInterface.register(NAME, _forward)
    # Without a mask function of its name, a back end is given no mask, and padding is attended to.
    AttentionMaskInterface.register(NAME, make_mask)
    _check_models_as_they_choose()
    return NAME


@cache  # so that it is done once
def _check_models_as_they_choose() -> None:
    """`transformers` asks no back end whether it can serve a model, so we add that step."""
    from transformers import PreTrainedModel

    choose_backend = PreTrainedModel.get_correct_attn_implementation

    @wraps(choose_backend)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = choose_backend(model, *args, **kwargs)
        if chosen == NAME:
            _check_model(type(model))
        return chosen

    PreTrainedModel.get_correct_attn_implementation = checked


def _check_model(model_class: Any) -> None:
    # Older models look the back end's name up in a table of their own, and would raise KeyError.
    for table, classes in _defined_beside(model_class).items():
        if table.endswith("ATTENTION_CLASSES"):
            classes.setdefault(NAME, partial(_refuse_table, table))
    is_own = model_class.__module__.startswith("transformers")  # and not a user's subclass
    if is_own and not model_class._can_set_attn_implementation():
        message = f"{model_class.__name__} computes attention itself, and never calls {NAME}"
        warnings.warn(message, stacklevel=2)


def _refuse_table(table: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RefusalError(
        f"this model takes its attention from its own table, {table}, and not from a back end; "
        + _ADVICE
    )


def _defined_beside(kind: type) -> dict[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def _forward(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **extras: Any,
) -> tuple[Any, None]:
    from attnladder.adapters.huggingface_mask import as_options
    from attnladder.frameworks import torch_ops

    refuse_dropout(dropout)
    _refuse_unknown(module, query, attention_mask, extras)
    options = as_options(attention_mask)
    if attention_mask is None and is_causal and query.shape[2] > 1:
        options = {"causal": True, "past_len": 0}
    if (position_bias := extras.get("position_bias")) is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias

    # As bshd views, since that is the layout in which `out` is wanted.
    given = {"q": query.transpose(1, 2), "k": key.transpose(1, 2), "v": value.transpose(1, 2)}
    given |= options | {"layout": "bshd", "scale": scaling}
    given |= {"softcap": extras.get("softcap"), "sinks": extras.get("s_aux")}
    row_sinks = extras.get("sinks")
    if frameworks.following(given) is not None:
        out, *lse = torch_ops.attend("auto", given)
    else:
        out, *lse = torch_ops.compute("auto", row_sinks is not None, given)
    if row_sinks is not None:  # (B, H, M, 1): each joins its row's sum, and so only shrinks the row
        share = (lse[0][..., None] - row_sinks).sigmoid()
        out = (out * share.transpose(1, 2)).to(out.dtype)
    return out, None


def _refuse_unknown(module: Any, query: Any, mask: Any, extras: dict[str, Any]) -> None:
    """Most of `extras` are a model's inputs passing through. These few would change the result."""
    if extras.get("output_attentions"):
        raise RefusalError(f"output_attentions needs the weights, which we never form; {_ADVICE}")
    attention_class: type = type(module)
    for name in _eager_keywords(attention_class) - _UNDERSTOOD:
        if extras.get(name) is not None:
            raise RefusalError(
                f"{type(module).__name__} passes {name}, which {NAME} does not implement; {_ADVICE}"
            )
    if mask is not None:
        return
    for name, extra in extras.items():
        has_a_row_a_query = getattr(extra, "ndim", 0) > 2 and extra.shape[-2] == query.shape[2]
        if has_a_row_a_query and not extra.is_floating_point():
            raise RefusalError(
                f"{type(module).__name__} gives each query's keys as {name}, in place of a mask, "
                f"and {NAME} does not read them; {_ADVICE}"
            )


@cache
def _eager_keywords(attention_class: type) -> set[str]:
    """The keywords that a model's own eager attention names, and so may act on."""
    eager = _defined_beside(attention_class).get("eager_attention_forward")
    return set(inspect.signature(eager).parameters) if eager else set()
