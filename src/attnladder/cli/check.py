"""`attnladder check`: the oracle, from a shell."""

import json
import os
import re
import runpy
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import fields
from enum import StrEnum
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import typer

from attnladder import adapters, checking
from attnladder.reference.core.errors import ArgumentError, ArgumentTypeError
from attnladder.reference.core.precision import Precision
from attnladder.reference.oracle.contract import FEATURES, SERVING_FEATURES, USUAL_FEATURES, Limits
from attnladder.reference.oracle.probes.shapes import SIZES


class Signature(StrEnum):
    attention = "attention"
    sdpa = "sdpa"
    flash_attn_func = "flash_attn_func"
    flash_attn_varlen_func = "flash_attn_varlen_func"
    flash_attn_with_kvcache = "flash_attn_with_kvcache"
    onnx_attention = "onnx_attention"


_STAGES = [field.name for field in fields(Precision)]
_LIMITS = [field.name for field in fields(Limits)]
_LISTS = ("head_sizes", "page_sizes", "block_sizes", "always")


def check(
    target: Annotated[
        str,
        typer.Argument(metavar="MODULE:FUNCTION", help="The kernel. MODULE may be a .py file."),
    ],
    dtype: Annotated[str, typer.Option(help="Of Q: f32, f16, bf16, e4m3fn, ...")] = "f32",
    kv_dtype: Annotated[str | None, typer.Option(help="Of K and V, if it differs.")] = None,
    features: Annotated[
        list[str] | None,
        typer.Option(
            help=f"With commas between: {', '.join(USUAL_FEATURES)}, or all for those; "
            f"and for serving {', '.join(SERVING_FEATURES)}."
        ),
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
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on notes, and if undetermined.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Of the probes.")] = 0,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="Your own sizes, once for each: heads=8,queries=1,keys=9000,dim=128."),
    ] = None,
    budget: Annotated[float | None, typer.Option(help="Seconds.")] = None,
    fail_fast: Annotated[
        bool, typer.Option("--fail-fast", help="Stop at the first failure.")
    ] = False,
    isolate: Annotated[
        bool, typer.Option("--isolate", help="Use a child process, to survive crashes and hangs.")
    ] = False,
    backward: Annotated[
        str | None,
        typer.Option(help="Check the gradients too: autograd, or the backward's MODULE:FUNCTION."),
    ] = None,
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
        precision[0] if precision and is_preset else _settings("--precision", precision, _STAGES)
    )
    limits = _settings("--limit", limit, _LIMITS)
    shapes = [_settings("--shape", sizes.split(","), SIZES) for sizes in shape or ()]
    if save is not None and not save.parent.is_dir():
        raise ArgumentError(f"--save is {save}, but there is no folder {save.parent}")

    with redirect_stdout(sys.stderr):  # what the kernel prints must not spoil the report
        kernel, supported = _load(target), tuple(FEATURES)
        if signature != Signature.attention:
            kernel = getattr(adapters, f"from_{signature}")(kernel)
            supported = kernel.features
        if "all" in names:
            usual = [name for name in supported if name in USUAL_FEATURES]
            names = [*usual, *(name for name in names if name != "all")]
        gradients = backward if backward is None or backward == "autograd" else _load(backward)
        if replay is not None:
            report = checking.replay(
                kernel, replay, arrays=arrays, strict=strict, isolate=isolate, backward=gradients
            )
        else:
            report = checking.check(
                kernel,
                dtype=dtype,
                kv_dtype=kv_dtype,
                features=names,
                precision=declared,
                limits=limits,
                arrays=arrays,
                strict=strict,
                seed=seed,
                shapes=shapes,
                budget=budget,
                fail_fast=fail_fast,
                isolate=isolate,
                backward=gradients,
            )
    print(json.dumps(report.as_dict(), indent=2) if as_json else report)
    if save is not None and not report.ok:
        report.failures[0].case.save(save)
    if not report.ok or (strict and not report.complete):
        raise typer.Exit(1)


def _load(target: str) -> Any:
    source, _, function = target.rpartition(":")
    if not source or not function:
        raise ArgumentError(f"{target!r} is not MODULE:FUNCTION, such as my_kernels:attention")
    is_file = source.endswith(".py")
    sys.path.insert(0, str(Path(source).resolve().parent) if is_file else os.getcwd())
    try:
        module = SimpleNamespace(**runpy.run_path(source)) if is_file else import_module(source)
    except (Exception, SystemExit) as error:  # a script may exit with 0, which means a pass
        raise ArgumentError(f"cannot import {source}: {type(error).__name__}: {error}") from None
    try:
        kernel = reduce(getattr, function.split("."), module)
    except AttributeError:
        raise ArgumentError(f"{source} has no {function!r}") from None
    if not callable(kernel):
        raise ArgumentTypeError(f"{target} is not a function")
    return kernel


def _settings(option: str, assignments: list[str] | None, known: Sequence[str]) -> Any:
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
    """A number, true or false; a pair of head sizes such as 192x128; or else a word."""
    if pair := re.fullmatch(r"(\d+)x(\d+)", text):
        return int(pair[1]), int(pair[2])
    try:
        return json.loads(text.lower())
    except json.JSONDecodeError:
        return text
