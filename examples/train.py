"""Train a small language model for a minute: one gated recurrence, then one ALiBi attention layer.

    pip install ".[examples]" torch
    python examples/train.py

The text is Python's language reference, which comes with Python, and the model predicts its next
byte. Every product, the recurrence, attention and the loss's logsumexp are steelkit's, forward and
backward. The slopes of ALiBi are learned.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics

import torch
from rich.progress import Progress, TextColumn
from torch import Tensor, nn

import steelkit as sk

BYTES = 256
PEAK_RATE = 1e-2
WARM_UP = 0.05  # of the time
HELD_OUT = 0.05  # of the text
PROMPT = b"The "


@sk.op
def compose(earlier, later):
    """Two steps of h = keep * h + new, as one."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@sk.op
def gated(gate, value):
    keep = sk.math.sigmoid(gate)
    return keep, (1 - keep) * value


state = sk.op(lambda keep, h: h)
add = sk.op(lambda product, other: product + other)
add_and_gelu = sk.op(lambda product, bias: sk.math.gelu_tanh(product + bias))
alibi = sk.op(lambda score, b, h, i, j, slopes: score + slopes[h] * (j - i))


class Model(nn.Module):
    def __init__(self, width: int = 128, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.gates = nn.Linear(width, 2 * width)
        self.mix = nn.Linear(width, width, bias=False)
        self.qkv = nn.Linear(width, 3 * width)
        self.slopes = nn.Parameter(torch.logspace(-8 / heads, -8, heads, base=2))
        self.merge = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width, bias=False)
        self.head = nn.Linear(width, BYTES)

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of the byte after each of (batch, length) bytes."""
        x = self.embedding(tokens)
        gate, value = linear(self.gates, self.norms[0](x)).chunk(2, -1)
        h = sk.scan(compose, (gate, value), (1, 0), axis=1, prologue=gated, epilogue=state)
        x = residual(self.mix, h, x)

        qkv = linear(self.qkv, self.norms[1](x)).unflatten(-1, (3, len(self.slopes), -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = sk.scaled_dot_product_attention(
            q, k, v, mask="causal", score_mod=alibi, operands=(self.slopes,)
        )
        x = residual(self.merge, attended.transpose(1, 2).flatten(2), x)

        x = residual(self.down, linear(self.up, self.norms[2](x), add_and_gelu), x)
        return linear(self.head, self.norms[3](x))

    def loss(self, tokens: Tensor) -> Tensor:
        logits = self(tokens[:, :-1])
        return (sk.logsumexp(logits, -1, True) - logits.gather(-1, tokens[:, 1:, None])).mean()


def linear(layer: nn.Linear, x: Tensor, epilogue=add) -> Tensor:
    return sk.matmul(x, layer.weight.T, epilogue=epilogue, operands=(layer.bias,))


def residual(layer: nn.Linear, x: Tensor, stream: Tensor) -> Tensor:
    return sk.matmul(x, layer.weight.T, epilogue=add, operands=(stream,))


def load_text() -> Tensor:
    """Some topics repeat others, so each line is taken once, lest the held-out part be seen."""
    lines = dict.fromkeys(line for page in topics.values() for line in page.splitlines())
    return torch.tensor([*" ".join(" ".join(lines).split()).encode()])


def batches(text: Tensor, size: int, length: int) -> Iterator[Tensor]:
    windows, generator = text.unfold(0, length + 1, 1), torch.Generator().manual_seed(0)
    while True:
        yield windows[torch.randint(len(windows), (size,), generator=generator)]


def take_step(model: Model, optimizer: torch.optim.Optimizer, batch: Tensor, rate: float) -> float:
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.zero_grad()
    loss = model.loss(batch)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item()


def train(model: Model, data: Iterator[Tensor], seconds: float) -> int:
    """The rate rises, then falls to 0 as the time runs out. Returns the number of steps."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[note]}")
    with Progress(*columns, auto_refresh=False) as progress:
        bar = progress.add_task("training", total=1, note="compiling")
        progress.refresh()
        take_step(model, optimizer, next(data), 0)
        start, steps = time.perf_counter(), 0
        while (done := (time.perf_counter() - start) / seconds) < 1:
            rate = PEAK_RATE * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
            loss, steps = take_step(model, optimizer, next(data), rate), steps + 1
            note = f"step {steps}, loss {loss:.2f}"
            progress.update(bar, completed=done, note=note, refresh=steps % 8 == 0)
        progress.update(bar, completed=1, refresh=True)
    return steps


@torch.no_grad()
def continuation(model: Model, prompt: Tensor, length: int) -> str:
    tokens = prompt
    while len(tokens) < length:
        probabilities = sk.softmax(model(tokens[None])[0, -1] / 0.7)
        tokens = torch.cat([tokens, probabilities.multinomial(1)])
    return bytes(tokens.tolist()).decode(errors="replace")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60, help="how long to train")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args(arguments)
    if not options.seconds > 0:
        parser.error("--seconds must be positive")

    torch.manual_seed(0)
    size, length = 16, 128
    text, model = load_text().to(options.device), Model().to(options.device)
    seen, held_out = text.tensor_split([int(len(text) * (1 - HELD_OUT))])
    steps = train(model, batches(seen, size, length), options.seconds)
    with torch.no_grad():
        loss = model.loss(held_out.unfold(0, length + 1, length))
    print(f"{steps * size * length / options.seconds:,.0f} bytes a second")
    print(f"loss on held-out text: {loss:.2f} nats a byte")
    print(continuation(model, text.new_tensor([*PROMPT]), length))


if __name__ == "__main__":
    main()
