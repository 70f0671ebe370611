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


def _greedy(model: Any, prompt: Any, cache: Any) -> Iterator[int]:
    """The first token comes from the prefill, and each later one from one step of decoding."""
    tokens = prompt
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

    from attnladder.adapters.huggingface_cache import AppendingCache

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = " ".join(f"The square of {number} is {number**2}." for number in range(context))
    prompt = AutoTokenizer.from_pretrained(name)(
        text, return_tensors="pt", truncation=True, max_length=context
    ).input_ids
    backends = "sdpa", huggingface.register()
    streams = {(backend, "default"): _greedy(model, prompt, None) for backend in backends}
    for backend in backends:
        streams[backend, "appending"] = _greedy(model, prompt, AppendingCache(model.config))
    order = list(streams)
    seconds: dict[tuple[str, str], list[float]] = {each: [] for each in order}

    def turn(contender: tuple[str, str], count: int) -> tuple[int, ...]:
        model.set_attn_implementation(contender[0])
        start = time.perf_counter()
        tokens = tuple(next(streams[contender]) for _ in range(count))
        seconds[contender].append((time.perf_counter() - start) / count)
        return tokens

    with torch.inference_mode():
        counts = [1] + [TOKENS_A_TURN] * rounds
        for count in track(counts, "decoding", console=Console(stderr=True), auto_refresh=False):
            tokens = {contender: turn(contender, count) for contender in order}
            if len(set(tokens.values())) > 1:
                print(f"the back ends disagree: {tokens}")
                raise typer.Exit(1)
            order.reverse()

    print(f"{name}, {context} tokens, {torch.get_num_threads()} threads: the same greedy tokens")
    for (backend, cache), (prefill, *steps) in seconds.items():
        ratio = paired_ratio(seconds["sdpa", "default"][1:], steps)
        print(
            f"{backend:<11} {cache:>9} cache: prefill {prefill:.2f} s, decode "
            f"{statistics.median(steps) * 1e3:.1f} ms a token, {ratio:.2f}x as fast as sdpa"
        )


if __name__ == "__main__":
    typer.run(decode_phase)
