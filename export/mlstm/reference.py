"""The multiplicative LSTM (Krause et al., arXiv:1609.07959), in the form that published checkpoints use.

The paper writes h = tanh(c ⊙ o) with a linear candidate u. Every published checkpoint has the usual LSTM's
two tanh in their place, as here.
"""

import torch
from torch import Tensor, nn


def _matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) / rows**0.5)


class MLSTM(nn.Module):
    """One layer. Matrices are [in, out], and the gates are ordered i, f, o, u."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.wmx = _matrix(inputs, hidden)
        self.wmh = _matrix(hidden, hidden)
        self.wx = _matrix(inputs, 4 * hidden)
        self.wh = _matrix(hidden, 4 * hidden)
        self.b = nn.Parameter(torch.zeros(4 * hidden))

    def forward(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """One step: x [batch, inputs] and h, c [batch, hidden] give the next h and c."""
        m = (x @ self.wmx) * (h @ self.wmh)
        z = x @ self.wx + m @ self.wh + self.b
        i, f, o, u = z.chunk(4, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(u)
        h = torch.sigmoid(o) * torch.tanh(c)
        return h, c


class MLSTMEncoder(nn.Module):
    """An embedding and a stack of layers, as in UniRep."""

    def __init__(self, tokens: int, embedding: int, hidden: int, layers: int = 1) -> None:
        super().__init__()
        self.hidden = hidden
        self.embedding = nn.Embedding(tokens, embedding)
        self.layers = nn.ModuleList(MLSTM(hidden if index else embedding, hidden) for index in range(layers))

    def forward(
        self, tokens: Tensor, lengths: Tensor, h0: Tensor | None = None, c0: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Read the first `lengths` [batch] of `tokens` [batch, steps], from a state [layers, batch, hidden].

        Gives h_avg, h_final and c_final [batch, hidden] of the top layer, and the state to go on from.
        """
        zeros = self.embedding.weight.new_zeros(len(self.layers), tokens.shape[0], self.hidden)
        h, c = list(zeros if h0 is None else h0), list(zeros if c0 is None else c0)
        h_sum = zeros[0]
        for step in range(tokens.shape[1]):
            running = (step < lengths).unsqueeze(1)
            x = self.embedding(tokens[:, step])
            for index, layer in enumerate(self.layers):
                x, c_next = layer(x, h[index], c[index])
                h[index] = torch.where(running, x, h[index])
                c[index] = torch.where(running, c_next, c[index])
            h_sum = h_sum + torch.where(running, x, 0.0)
        return {
            "h_avg": h_sum / lengths.unsqueeze(1),
            "h_final": h[-1],
            "c_final": c[-1],
            "h_state": torch.stack(h),
            "c_state": torch.stack(c),
        }
