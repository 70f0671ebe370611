"""A real model's decode phase on our back end and on `sdpa`. Run it with `python -m`."""

import statistics
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from attnladder.adapters import huggingface
from attnladder.bench.timing import paired_ratio

TOKENS_A_TURN = 8


def _greedy(model: Any, prompt: Any) -> Iterator[int]:
    """The first token comes from the prefill, and each later one from one step of decoding."""
    tokens, cache = prompt, None
    while True:
        result = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = result.logits.argmax(-1), result.past_key_values
        yield int(tokens)


def decode_phase(
    name: Annotated[
        str, typer.Option("--model", help="A causal language model's name or folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    context: Annotated[int, typer.Option(min=1, help="The prompt's length in tokens.")] = 4096,
    rounds: Annotated[int, typer.Option(min=1, help="Turns of 8 tokens for each back end.")] = 12,
) -> None:
    """Time whole decode steps in f32, the back ends taking turns, and compare their tokens."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = " ".join(f"The square of {number} is {number**2}." for number in range(context))
    prompt = AutoTokenizer.from_pretrained(name)(
        text, return_tensors="pt", truncation=True, max_length=context
    ).input_ids
    backends = ["sdpa", huggingface.register()]
    streams = {backend: _greedy(model, prompt) for backend in backends}
    seconds: dict[str, list[float]] = {backend: [] for backend in backends}

    def turn(backend: str, count: int) -> list[int]:
        model.set_attn_implementation(backend)
        start = time.perf_counter()
        tokens = [next(streams[backend]) for _ in range(count)]
        seconds[backend].append((time.perf_counter() - start) / count)
        return tokens

    with torch.inference_mode():
        counts = [1] + [TOKENS_A_TURN] * rounds
        for count in track(counts, "decoding", console=Console(stderr=True), auto_refresh=False):
            first, second = (turn(backend, count) for backend in backends)
            if first != second:
                print(
                    f"the back ends disagree: {dict(zip(backends, (first, second), strict=True))}"
                )
                raise typer.Exit(1)
            backends.reverse()

    print(f"{name}, {context} tokens, {torch.get_num_threads()} threads: the same greedy tokens")
    for backend, (prefill, *steps) in seconds.items():
        step = statistics.median(steps)
        print(f"{backend:<11} prefill {prefill:.2f} s, decode {step * 1e3:.1f} ms a token")
    print(
        f"decode is {paired_ratio(*(times[1:] for times in seconds.values())):.2f}x as fast as sdpa"
    )


if __name__ == "__main__":
    typer.run(decode_phase)
