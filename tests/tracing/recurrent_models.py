"""Models with a Python loop over time. With `whole`, a loop's count is a plain number, so every round is traced."""

import torch
from torch import nn

WIDTH = 256


class Decoder(nn.Module):
    def __init__(self, loop, whole=False):
        super().__init__()
        self.loop, self.count = loop, int if whole else lambda count: count
        self.cell, self.out = nn.GRUCell(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, frames, text):
        return getattr(self, self.loop)(frames, text).square().mean()

    def counted(self, frames, text):
        state, outputs = frames[:, 0], []
        for step in range(1, self.count(frames.shape[1])):
            weights = (text * state[:, None]).sum(-1).softmax(1)
            state = self.cell(frames[:, step], (weights[:, None] @ text)[:, 0] if step > 1 else state)
            outputs.append(self.out(state))
        return torch.stack(outputs, 1) - frames[:, 1:]

    def while_shorter(self, frames, text):
        state, outputs = None, []
        while len(outputs) < self.count(frames.shape[1]):
            state = self.cell(frames[:, len(outputs)], state)
            outputs += [self.out(state)[:, None]]
        return torch.cat(outputs, 1) - frames

    def two_loops(self, frames, text):
        state, outputs = None, torch.zeros_like(frames)
        for place in range(self.count(text.shape[1])):
            state = self.cell(text[:, place], state)
        for step in range(self.count(frames.shape[1])):
            state = self.cell(self.out(frames[:, step]), state)
            outputs[:, step] = state
        return outputs

    def heavier_later(self, frames, text):
        state = None
        for step in range(self.count(frames.shape[1])):
            state = self.cell(frames[:, step], state)
            if step > 40:
                state = self.out(text + state[:, None]).mean(1)
        return state

    def heavier_now_and_then(self, frames, text):
        state = None
        for step in range(self.count(frames.shape[1])):
            state = self.cell(frames[:, step], state)
            if step % 25 == 24:
                state = self.out(text + state[:, None]).mean(1)
        return state

    def heavier_in_stages(self, frames, text):
        state = None
        for step in range(self.count(frames.shape[1])):
            state = self.cell(self.out(frames[:, : 1 + step // 30]).tanh().mean(1), state)
        return state

    def counting_results(self, frames, text):
        states = [None]
        for step in range(self.count(frames.shape[1])):
            states.append(self.cell(frames[:, step], states[-1]))
        return states[-1] + sum(self.out(text).tanh().mean() for _ in range(len(states) // 32))
