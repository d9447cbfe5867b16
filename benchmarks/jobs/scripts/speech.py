"""A speech encoder whose dataset decodes each file of a folder, with no list of lengths."""

import sys
from pathlib import Path

import soundfile
import torch
from torch import nn

FILES = sorted(Path(sys.argv[1]).iterdir())


class Spectrograms(torch.utils.data.Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return len(FILES)

    def __getitem__(self, index: int) -> torch.Tensor:
        sound = torch.from_numpy(soundfile.read(FILES[index], dtype="float32")[0])
        return torch.stft(sound, 400, 160, window=torch.hann_window(400), return_complex=True).abs().log1p().T


layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(6)]
model = nn.Sequential(nn.Linear(201, 256), *layers).cuda()
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(
    Spectrograms(), 32, num_workers=2, collate_fn=lambda clips: nn.utils.rnn.pad_sequence(clips, batch_first=True)
)
for features in loader:
    model(features.cuda()).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
