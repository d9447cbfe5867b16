"""A speech decoder with additive attention, which runs once for each frame."""

import torch
from torch import Tensor, nn

BANDS, ENCODED, STATE, ATTENTION = 80, 512, 1024, 128


class Speaker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.recurrence = nn.Embedding(100, ENCODED), nn.LSTMCell(BANDS + ENCODED, STATE)
        self.of_text, self.of_state = nn.Linear(ENCODED, ATTENTION), nn.Linear(STATE, ATTENTION)
        self.energy, self.to_bands = nn.Linear(ATTENTION, 1), nn.Linear(STATE + ENCODED, BANDS)

    def attend(self, encoded: Tensor, projected: Tensor, hidden: Tensor) -> Tensor:
        energies = self.energy((projected + self.of_state(hidden).unsqueeze(1)).tanh())
        return torch.bmm(energies.softmax(1).mT, encoded).squeeze(1)

    def forward(self, text: Tensor, spectrogram: Tensor) -> Tensor:
        encoded = self.letters(text)
        projected, attended, state, spoken = self.of_text(encoded), encoded.mean(1), None, []
        for frame in range(spectrogram.size(1)):
            state = self.recurrence(torch.cat([spectrogram[:, frame], attended], 1), state)
            attended = self.attend(encoded, projected, state[0])
            spoken.append(self.to_bands(torch.cat([state[0], attended], 1)))
        return nn.functional.mse_loss(torch.stack(spoken, 1), spectrogram)
