"""UniRep as TAPE stores it, alone or inside a task's model. TAPE feeds and averages the stop token too."""

from dataclasses import replace

from .assembly import Checkpoint, assembled, optional_head, row_layer
from .stored import Stored
from .unirep import CLASSES, VOCABULARY


def read(stored: Stored) -> Checkpoint | None:
    if (root := stored.prefix_of("encoder.mlstm_cell.wh.bias")) is None:
        return None
    cell, task = f"{root}encoder.mlstm_cell.", root.removesuffix("unirep.")
    embedding = stored.take(f"{root}embed_matrix.weight", VOCABULARY.size, None)
    layer = row_layer(stored, lambda name: f"{cell}{name}.weight", [f"{cell}wh.bias"], embedding.shape[1])
    stored.require_all_read(cell)
    names = f"{task}feedforward.weight", f"{task}feedforward.bias"
    head = optional_head(stored, *names, (CLASSES, len(layer["wmh"])), by_rows=True)
    return Checkpoint("TAPE", assembled(stored, embedding, [layer], head), replace(VOCABULARY, feeds_stop=True))
