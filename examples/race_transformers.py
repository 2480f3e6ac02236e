"""Time the decoding of generate.py beside that of transformers in float32, on the CPU.

pip install ".[examples]" torch transformers
python examples/race_transformers.py
"""

import statistics
import time
from collections.abc import Iterator, Sequence

import generate
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steelkit as sk

ROUNDS, TOKENS = 9, 32
PAUSE_SECONDS = 0.15  # for the last library's idle threads to stop spinning


@torch.inference_mode()
def decode_with_transformers(model: torch.nn.Module, prompt: Sequence[int]) -> Iterator[int]:
    """Greedily, and without the overhead of `model.generate`."""
    tokens, cache = torch.tensor([prompt]), None
    while True:
        output = model(tokens, past_key_values=cache, use_cache=True)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        yield int(tokens)


def tokens_a_second(stream: Iterator[int]) -> float:
    time.sleep(PAUSE_SECONDS)
    times = [time.perf_counter() for _ in zip(range(TOKENS), stream, strict=False)]
    return float(1 / np.median(np.diff(times)))


def main() -> None:
    torch.set_num_threads(sk.get_num_threads())
    text = generate.CHAT.format(prompt="Why is the sky blue?")
    prompt, steps = AutoTokenizer.from_pretrained(generate.REPOSITORY).encode(text), ROUNDS * TOKENS
    ours = generate.Model(generate.load_config(), len(prompt) + steps)
    theirs = AutoModelForCausalLM.from_pretrained(generate.REPOSITORY, dtype=torch.float32)
    streams = generate.generate(ours, prompt, steps, 0), decode_with_transformers(theirs, prompt)

    rounds = [[*map(tokens_a_second, streams)] for _ in range(ROUNDS)]
    for name, rate in zip(("steelkit", "transformers"), np.median(rounds, 0), strict=True):
        print(f"{name}: {rate:.1f} tokens a second")
    print(f"speed-up: {statistics.median(mine / other for mine, other in rounds):.2f}x")


if __name__ == "__main__":
    main()
