"""examples/train.py, against the same model in plain PyTorch."""

import copy
import itertools
import math
import re

import pytest
import torch
import train
from torch.nn import functional


class PlainModel(train.Model):
    def forward(self, tokens):
        x = self.embedding(tokens)
        gate, value = self.gates(self.norms[0](x)).chunk(2, -1)
        states = [torch.zeros_like(x[:, 0])]
        for keep, new in zip(gate.sigmoid().unbind(1), value.unbind(1), strict=True):
            states.append(keep * states[-1] + (1 - keep) * new)
        x = x + self.mix(torch.stack(states[1:], 1))

        qkv = self.qkv(self.norms[1](x)).unflatten(-1, (3, len(self.slopes), -1))
        positions = torch.arange(tokens.shape[1], device=x.device)
        distance = positions - positions[:, None]
        bias = (self.slopes[:, None, None] * distance).masked_fill(distance > 0, -math.inf)
        attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), bias)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))

        x = x + self.down(functional.gelu(self.up(self.norms[2](x)), approximate="tanh"))
        return self.head(self.norms[3](x))

    def loss(self, tokens):
        return functional.cross_entropy(self(tokens[:, :-1]).mT, tokens[:, 1:])


def losses(model, batches):
    optimizer = torch.optim.AdamW(model.parameters())
    return [train.take_step(model, optimizer, batch, train.PEAK_RATE / 4) for batch in batches]


@pytest.mark.gradients
@pytest.mark.tensors
@pytest.mark.large
def test_the_losses_are_those_of_plain_pytorch_in_float64(backend):
    torch.manual_seed(0)
    ours = train.Model().to(backend.device)
    plain = copy.deepcopy(ours).double()
    plain.__class__ = PlainModel
    text = train.load_text().to(backend.device)
    batches = list(itertools.islice(train.batches(text, 4, 48), 20))
    got, want = losses(ours, batches), losses(plain, batches)
    assert want[-1] < 0.6 * want[0]
    # Each step's gradients are within about 1e-6, and Adam magnifies the errors of the smallest.
    assert got == pytest.approx(want, rel=1e-4)
    torch.testing.assert_close(ours.slopes.double(), plain.slopes, rtol=0, atol=1e-4)


def test_the_command(capsys):
    train.main(["--seconds", "0.3"])
    printed = capsys.readouterr().out
    assert re.search(r"training .* 100% .* loss \d", printed)
    assert 0 < float(re.search(r"held-out text: (\S+)", printed)[1]) < 2 * math.log(train.BYTES)
    assert "\nThe " in printed
