"""`attnladder check`: the oracle, from a shell."""

import importlib
import json
import os
import runpy
import sys
from contextlib import redirect_stdout
from dataclasses import fields
from enum import StrEnum
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

import typer

from attnladder import adapters, checking
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.precision import Precision
from attnladder.reference.oracle.contract import FEATURES, Limits


class Signature(StrEnum):
    attention = "attention"
    sdpa = "sdpa"
    flash_attn_func = "flash_attn_func"
    flash_attn_with_kvcache = "flash_attn_with_kvcache"
    onnx_attention = "onnx_attention"


_LISTS = ("head_sizes", "page_sizes", "always")


def check(
    target: Annotated[
        str,
        typer.Argument(metavar="MODULE:FUNCTION", help="The kernel. MODULE may be a .py file."),
    ],
    dtype: Annotated[str, typer.Option(help="Of Q: f32, f16, bf16, e4m3fn, ...")] = "f32",
    kv_dtype: Annotated[str | None, typer.Option(help="Of K and V, if it differs.")] = None,
    features: Annotated[
        list[str] | None, typer.Option(help=f"With commas between: {', '.join(FEATURES)}; or all.")
    ] = None,
    precision: Annotated[
        list[str] | None,
        typer.Option(help="iree, onnxruntime or nvidia-fp8; or STAGE=DTYPE, once for each stage."),
    ] = None,
    limit: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE, once for each, as in head_sizes=64,128.")
    ] = None,
    signature: Annotated[
        Signature, typer.Option(help="Whose arguments the kernel takes.")
    ] = Signature.attention,
    arrays: Annotated[str, typer.Option(help="numpy, torch, torch:cuda, jax or cupy.")] = "numpy",
    strict: Annotated[bool, typer.Option("--strict", help="Fail on notes too.")] = False,
    seed: Annotated[int, typer.Option(help="Of the probes.")] = 0,
    save: Annotated[
        Path | None, typer.Option(help="Write the first failure's smallest case to this .npz.")
    ] = None,
    replay: Annotated[
        Path | None, typer.Option(help="Run only this saved case, in its own dtype and precision.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Check an attention kernel, and name its mistake."""
    names = [name.strip() for group in features or () for name in group.split(",") if name.strip()]
    is_preset = precision is not None and len(precision) == 1 and "=" not in precision[0]
    declared = (
        precision[0] if precision and is_preset else _settings("--precision", precision, Precision)
    )
    limits = _settings("--limit", limit, Limits)
    if save is not None and not save.parent.is_dir():
        raise ArgumentError(f"--save is {save}, but there is no folder {save.parent}")

    with redirect_stdout(sys.stderr):  # what the kernel prints must not spoil the report
        kernel, supported = _load(target), tuple(FEATURES)
        if signature != Signature.attention:
            kernel = getattr(adapters, f"from_{signature}")(kernel)
            supported = kernel.features
        if replay is not None:
            report = checking.replay(kernel, replay, arrays=arrays, strict=strict)
        else:
            report = checking.check(
                kernel,
                dtype=dtype,
                kv_dtype=kv_dtype,
                features=supported if names == ["all"] else names,
                precision=declared,
                limits=limits,
                arrays=arrays,
                strict=strict,
                seed=seed,
            )
    print(json.dumps(report.as_dict(), indent=2) if as_json else report)
    if not report.ok:
        if save is not None:
            report.failures[0].case.save(save)
        raise typer.Exit(1)


def _load(target: str) -> Any:
    source, _, function = target.rpartition(":")
    if not source or not function:
        raise ArgumentError(f"{target!r} is not MODULE:FUNCTION, such as my_kernels:attention")
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).resolve().parent) if is_file else os.getcwd())
    try:
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except (Exception, SystemExit) as error:  # a script may exit with 0, which means a pass
        raise ArgumentError(f"cannot import {source}: {type(error).__name__}: {error}") from None
    first, *rest = function.split(".")
    try:
        kernel = reduce(getattr, rest, names[first])
    except (KeyError, AttributeError):
        raise ArgumentError(f"{source} has no {function!r}") from None
    if not callable(kernel):
        raise ArgumentTypeError(f"{target} is not a function")
    return kernel


def _settings(option: str, assignments: list[str] | None, of: type[Limits | Precision]) -> Any:
    known = [field.name for field in fields(of)]
    settings: dict[str, Any] = {}
    for assignment in assignments or ():
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ArgumentError(f"{option} takes NAME=VALUE, not {assignment!r}")
        name = name.replace("-", "_")
        if name not in known:
            raise ArgumentError(f"{option} has no {name!r}; choose from {', '.join(known)}")
        settings[name] = [*map(_value, text.split(","))] if name in _LISTS else _value(text)
    return settings


def _value(text: str) -> Any:
    """A number, true or false; or else a word."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text
