"""Small trained and built models whose right answers are known."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import compolens as cl


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def correct(model, batch):
    return model(batch[0]).argmax(-1) == batch[1]


def quadrants(count, seed):
    """Four classes, which only the first two of ten inputs decide."""
    x = torch.randn(count, 10, generator=torch.Generator().manual_seed(seed))
    return x, 2 * (x[:, 0] > 0) + (x[:, 1] > 0)


def trained_mlp():
    model = _two_layers()
    model.load_state_dict(_trained_weights())
    return model


def _two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 4))


@functools.cache
def _trained_weights():
    model = _two_layers()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(300):
        cross_entropy(model, quadrants(128, 1000 + step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


class TwoQuestions(nn.Module):
    """Says whether input 0 is positive (question 0), and whether input 1 is (question 1)."""

    def __init__(self, wiring, width=4):
        super().__init__()
        self.hidden = nn.Linear(2, 4 * width, bias=False)
        self.out = nn.Linear(4 * width, 2, bias=False)
        # Entangled: the weights meet a sum and a difference, and each answer needs both.
        self.mix = torch.eye(2) if wiring == "separate" else torch.tensor([[1.0, 1], [1, -1]])
        decode = torch.linalg.inv(self.mix)
        self.hidden.weight.data = torch.cat([torch.eye(2), -torch.eye(2)]).repeat(width, 1)
        self.out.weight.data = torch.cat([decode, -decode], 1).repeat(1, width) * 4 / width

    def forward(self, x):
        answers = self.out(self.hidden(x[:, :2] @ self.mix).relu()).gather(1, x[:, 2:].long())
        return torch.cat([-answers, answers], 1)


class Towers(nn.Module):
    """The same questions, learned by a network each, or by one network that answers both."""

    def __init__(self, shared):
        super().__init__()
        torch.manual_seed(0)
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 2))
            for _ in range(1 if shared else 2)
        )
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        batches = [subroutine.train[0] for subroutine in questions().values()]
        for batch in batches * 50:
            cross_entropy(self, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    def forward(self, x):
        return torch.where(x[:, 2:] == 0, self.towers[0](x[:, :1]), self.towers[-1](x[:, 1:2]))


def questions(count=200):
    """A `Subroutine` per question. The other input is larger, so that a leak of it is fatal."""

    def batch(question, seed):
        generator = torch.Generator().manual_seed(10 * seed + question)
        signs = torch.randint(2, (count, 2), generator=generator) * 2.0 - 1
        x = signs * (0.5 + torch.rand(count, 2, generator=generator))
        x[:, 1 - question] *= 2
        return [(F.pad(x, (0, 1), value=question), (x[:, question] > 0).long())]

    return {
        name: cl.Subroutine(*(batch(question, seed) for seed in range(3)))
        for question, name in enumerate(["first", "second"])
    }


class Mixture(nn.Module):
    """A shared layer, to which a code adds a mixture of experts."""

    def __init__(self, experts, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs)
        self.bank = nn.Parameter(torch.randn(experts, inputs, outputs) / inputs**0.5)

    def forward(self, x, code):
        added = (torch.einsum("ni,eio->neo", x, self.bank) * code[..., None]).sum(1)
        return torch.tanh(self.base(x) + added)
