"""A script's loop over time is traced in a few rounds, and gives the peaks of one that is traced whole."""

import pytest
from checking import assumes

SHORTENED = "The first rounds of the loop"
SCRIPT = """
import torch
from torch import nn

torch.manual_seed(0)
clips = [torch.zeros(int(n), 64) for n in torch.randint(64, 80, (24,))]
loader = torch.utils.data.DataLoader(clips, batch_size=4, collate_fn=nn.utils.rnn.pad_sequence)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(64, 64), nn.Linear(64, 16384)

    def forward(self, frames):
        {keep}
        state, made = None, []
        for step in range({count}(frames.size(0))):
            state = self.cell(frames[step], state)
            made.append(self.out(state).tanh())
            {extra}
        return torch.stack(made)


decoder = Decoder().cuda()
optimizer = torch.optim.Adam(decoder.parameters())
for frames in loader:
    optimizer.zero_grad()
    decoder(frames.cuda()).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("keep", ["pass", "self.frames = frames * 2"])
def test_a_few_rounds_stand_for_all(check_script, keep):
    short, whole = (check_script(SCRIPT.format(keep=keep, count=count, extra=""), start="") for count in ("", "int"))
    assert assumes(short, SHORTENED) and not assumes(whole, SHORTENED) and not short.doubts
    assert short.peak_allocated_bytes == pytest.approx(whole.peak_allocated_bytes, rel=0.002)
    assert short.peak_reserved_bytes == pytest.approx(whole.peak_reserved_bytes, rel=0.02)


def test_a_loop_whose_later_rounds_differ_is_traced_whole(check_script):
    extra = "made[-1] = made[-1].exp() if step > 40 else made[-1]"
    assert not assumes(check_script(SCRIPT.format(keep="pass", count="", extra=extra), start=""), SHORTENED)


def test_a_count_that_is_cut_from_a_quotient_is_still_a_symbol(check_script):
    code = SCRIPT.format(keep="pass", count="(lambda n: int(2 * n / 2))", extra="")
    assert assumes(check_script(code, start=""), SHORTENED)
