"""The multiplicative LSTM (Krause et al., arXiv:1609.07959), in the form that published checkpoints use.

The paper writes h = tanh(c ⊙ o) with a linear candidate u. Every published checkpoint has the usual LSTM's
two tanh in their place, as here.
"""

import torch
from torch import Tensor, nn

State = tuple[Tensor, Tensor]


def _matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(rows, columns) / rows**0.5)


class MLSTM(nn.Module):
    """One layer. Matrices are [in, out], and the gates are ordered i, f, o, u."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden
        self.wmx = _matrix(inputs, hidden)
        self.wmh = _matrix(hidden, hidden)
        self.wx = _matrix(inputs, 4 * hidden)
        self.wh = _matrix(hidden, 4 * hidden)
        self.b = nn.Parameter(torch.zeros(4 * hidden))

    def step(self, x: Tensor, h: Tensor, c: Tensor) -> State:
        """x [batch, inputs] and h, c [batch, hidden] give the next h and c."""
        m = (x @ self.wmx) * (h @ self.wmh)
        z = x @ self.wx + m @ self.wh + self.b
        i, f, o, u = z.chunk(4, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(u)
        h = torch.sigmoid(o) * torch.tanh(c)
        return h, c

    def forward(
        self, x: Tensor, state: State | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Read the first `lengths` [batch] steps of x [batch, steps, inputs], from h, c [batch, hidden].

        Gives every h [batch, steps, hidden], which is zero past a sequence's length, and the last h and c.
        """
        if x.ndim != 3:
            raise ValueError(
                f"x: expected batch x steps x inputs, got {tuple(x.shape)}; one step is .step(x, h, c)"
            )
        zeros = x.new_zeros(x.shape[0], self.hidden)
        if lengths is None:
            lengths = x.new_full((x.shape[0],), x.shape[1], dtype=torch.int64)
        return self.recurrence(x, *(state or (zeros, zeros)), lengths)

    def recurrence(self, x: Tensor, h: Tensor, c: Tensor, lengths: Tensor) -> tuple[Tensor, State]:
        h_steps = []
        for step in range(x.shape[1]):
            running = (step < lengths).unsqueeze(1)
            h_next, c_next = self.step(x[:, step], h, c)
            h, c = torch.where(running, h_next, h), torch.where(running, c_next, c)
            h_steps.append(torch.where(running, h_next, 0.0))
        return torch.stack(h_steps, dim=1), (h, c)


class MLSTMEncoder(nn.Module):
    """An embedding, a stack of layers and, with `classes`, a head that predicts the next token, as in UniRep."""

    def __init__(self, tokens: int, embedding: int, hidden: int, layers: int = 1, classes: int = 0) -> None:
        super().__init__()
        self.hidden = hidden
        self.embedding = nn.Embedding(tokens, embedding)
        self.layers = nn.ModuleList(MLSTM(hidden if index else embedding, hidden) for index in range(layers))
        self.head = nn.Linear(hidden, classes) if classes else None

    def forward(
        self, tokens: Tensor, lengths: Tensor, h0: Tensor | None = None, c0: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Read the first `lengths` [batch] of `tokens` [batch, steps], from a state [layers, batch, hidden].

        Gives h_avg, h_final and c_final [batch, hidden] of the top layer, the state to go on from, and
        h_steps and the head's log_probs [steps, batch, ...].
        """
        x, states = self.embedding(tokens), []
        zeros = x.new_zeros(len(self.layers), tokens.shape[0], self.hidden)
        h0, c0 = (zeros if each is None else each for each in (h0, c0))
        for index, layer in enumerate(self.layers):
            x, state = layer(x, (h0[index], c0[index]), lengths)
            states.append(state)
        h, c = zip(*states, strict=True)
        outputs = {
            "h_avg": x.sum(dim=1) / lengths.unsqueeze(1),
            "h_final": h[-1],
            "c_final": c[-1],
            "h_state": torch.stack(h),
            "c_state": torch.stack(c),
            "h_steps": x.transpose(0, 1),
        }
        if self.head is not None:
            outputs["log_probs"] = self.head(outputs["h_steps"]).log_softmax(dim=2)
        return outputs
