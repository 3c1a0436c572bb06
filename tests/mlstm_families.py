"""Small checkpoints in each mLSTM family's own layout, with what that family computes from them.

Nothing here comes from the readers, so a misreading on one side shows as a difference.
"""

import argparse
import html
import json
import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

HIDDEN = 12
PARTS = ("x", "h", "mx", "mh")

START, STOP = 24, 25
RESIDUES = {letter: n for n, letter in enumerate("MRHKDESTNQCUGPAVIFYWLO", 1)} | dict.fromkeys("XZBJ", 23)
PROTEINS = ("MSKGEELFTGVVPILVELDG", "W", "ACDEFGHIKLMNPQRSTVWY", "MUOXZBJK")
REVIEWS = (
    "Good.",
    "  Fish &amp; chips,\nnever  again \n",
    "so so so so <br />dull\t&lt;b&gt; &eacute;",
    "A naïve café",
)
# What Unidecode gives for the samples' letters, so the tests need not install it.
TRANSLITERATED = {"ï": "i", "é": "e"}


@dataclass(frozen=True)
class Family:
    path: Path
    samples: tuple[str, ...]
    expected: Callable[[str], dict]


def noise(rng, *shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def gains(rng, *shape):
    return rng.uniform(1.1, 2.0, shape).astype(np.float32)


def sizes(width):
    """Inputs and outputs of a layer's four matrices."""
    return {"x": (width, 4 * HIDDEN), "h": (HIDDEN, 4 * HIDDEN), "mx": (width, HIDDEN), "mh": (HIDDEN, HIDDEN)}


def wide(array):
    return np.asarray(array).astype(np.float64)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def recur(inputs, matrices, bias, order):
    """One layer from a zero state. The matrices are [in, out]; `order` names the quarters of z."""
    h = c = np.zeros(HIDDEN)
    steps = []
    for x in inputs:
        m = (x @ matrices["mx"]) * (h @ matrices["mh"])
        z = dict(zip(order, np.split(x @ matrices["x"] + m @ matrices["h"] + bias, 4), strict=True))
        c = sigmoid(z["f"]) * c + sigmoid(z["i"]) * np.tanh(z["u"])
        h = sigmoid(z["o"]) * np.tanh(c)
        steps.append(h)
    return np.stack(steps), c


def outputs(steps, cell, head, classes):
    """State t is scored against `classes[t]`; `head` is ([hidden, classes], bias) or None."""
    likelihood = None
    if head is not None:
        logits = steps[: len(classes)] @ wide(head[0]) + wide(head[1])
        chosen = logits[np.arange(len(classes)), classes]
        likelihood = float((chosen - np.logaddexp.reduce(logits, axis=1)).sum())
    return {
        "h_steps": steps,
        "h_avg": steps.mean(axis=0),
        "h_final": steps[-1],
        "c_final": cell,
        "log_likelihood": likelihood,
    }


def column_layer(rng, width):
    """A layer as UniRep and OpenAI store it: [in, out], with one gain a column."""
    layer = {"b": noise(rng, 4 * HIDDEN, scale=0.5)}
    for part, shape in sizes(width).items():
        layer[f"w{part}"] = noise(rng, *shape)
        layer[f"g{part}"] = gains(rng, shape[1])
    return layer


def run_column_layers(embedding, layers, tokens):
    steps = wide(embedding)[tokens]
    for layer in layers:
        matrices = {}
        for part in PARTS:
            w = wide(layer[f"w{part}"])
            matrices[part] = w * layer[f"g{part}"] / np.sqrt(np.maximum((w * w).sum(axis=0), 1e-12))
        steps, cell = recur(steps, matrices, wide(layer["b"]), "ifou")
    return steps, cell


def row_matrix(stored, name):
    """A PyTorch [out, in] weight, normed by row if it is stored in two parts, as [in, out]."""
    if name in stored:
        return wide(stored[name]).T
    v = wide(stored[f"{name}_v"])
    return (wide(stored[f"{name}_g"]) * v / np.linalg.norm(v, axis=1, keepdims=True)).T


def tensors(arrays):
    return OrderedDict((key, torch.from_numpy(array)) for key, array in arrays.items())


def made(folder):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def protein_tokens(text):
    return np.array([START, *(RESIDUES[letter] for letter in text), STOP])


def unirep_arrays(seed, depth):
    rng = np.random.default_rng(seed)
    layers = [column_layer(rng, HIDDEN if n else 10) for n in range(depth)]
    return noise(rng, 26, 10), layers, (noise(rng, HIDDEN, 25), noise(rng, 25))


def unirep_expected(embedding, layers, head, text):
    # Stop is scored but never fed, and the head has no class for padding.
    tokens = protein_tokens(text)
    return outputs(*run_column_layers(embedding, layers, tokens[:-1]), head, tokens[1:] - 1)


def write_churchlab(folder, *, depth):
    folder = made(folder)
    embedding, layers, head = unirep_arrays(depth, depth)
    files = {"embed_matrix": embedding, "fully_connected_weights": head[0], "fully_connected_biases": head[1]}
    for n, layer in enumerate(layers):
        scope = "rnn_mlstm_mlstm" if depth == 1 else f"rnn_mlstm_stack_mlstm_stack{n}_mlstm_stack{n}"
        files |= {f"{scope}_{name}": array for name, array in layer.items()}
    for name, array in files.items():
        np.save(folder / f"{name}:0.npy", array)
    return Family(folder, PROTEINS, lambda text: unirep_expected(embedding, layers, head, text.strip()))


def write_jax_unirep(folder, *, depth, with_head=True):
    """The head is read as the shipped ones were trained. Evotuning numbers the classes otherwise."""
    folder = made(folder)
    embedding, layers, head = unirep_arrays(10 + depth, depth)
    arrays = {"embedding": embedding}
    for n, layer in enumerate(layers):
        arrays |= {f"mlstm.{n}.{name}": layer[name] for name in sorted(layer)}
    if with_head:
        arrays |= {"dense.w": head[0], "dense.b": head[1]}
    np.savez(folder / "model_weights.npz", **arrays)
    return Family(folder, PROTEINS, partial(unirep_expected, embedding, layers, head if with_head else None))


def write_tape(folder, *, with_head):
    folder = made(folder)
    rng = np.random.default_rng(20 + with_head)
    root = "unirep." if with_head else ""
    cell = f"{root}encoder.mlstm_cell"
    stored = {f"{root}embed_matrix.weight": noise(rng, 26, 10)}
    for part, (fan_in, fan_out) in sizes(10).items():
        stored[f"{cell}.w{part}.weight_g"] = gains(rng, fan_out, 1)
        stored[f"{cell}.w{part}.weight_v"] = noise(rng, fan_out, fan_in)
    stored[f"{cell}.wh.bias"] = noise(rng, 4 * HIDDEN, scale=0.5)
    head = None
    if with_head:
        stored |= {"feedforward.weight": noise(rng, 25, HIDDEN), "feedforward.bias": noise(rng, 25)}
        head = stored["feedforward.weight"].T, stored["feedforward.bias"]
    torch.save(tensors(stored), folder / "pytorch_model.bin")
    config = {
        "finetuning_task": None,
        "hidden_dropout_prob": 0.1,
        "hidden_size": HIDDEN,
        "initializer_range": 0.02,
        "input_size": 10,
        "layer_norm_eps": 1e-12,
        "num_labels": 2,
        "output_attentions": False,
        "output_hidden_states": False,
        "torchscript": False,
        "vocab_size": 26,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def expected(text):
        tokens = protein_tokens(text)
        matrices = {part: row_matrix(stored, f"{cell}.w{part}.weight") for part in PARTS}
        inputs = wide(stored[f"{root}embed_matrix.weight"])[tokens]
        # TAPE's own loss raises on this 25-class head, so the classes are taken to be UniRep's.
        return outputs(*recur(inputs, matrices, wide(stored[f"{cell}.wh.bias"]), "ifou"), head, tokens[1:] - 1)

    return Family(folder, PROTEINS, expected)


def write_openai(folder):
    folder = made(Path(folder) / "model")
    rng = np.random.default_rng(30)
    embedding, layer = noise(rng, 256, 7), column_layer(rng, 7)
    head = noise(rng, HIDDEN, 256), noise(rng, 256)
    rest = [layer[name] for name in ("wmx", "wmh", "b", "gx", "gh", "gmx", "gmh")]
    for n, array in enumerate([embedding, layer["wx"], *np.hsplit(layer["wh"], 4), *rest, *head]):
        np.save(folder / f"{n}.npy", array)

    def expected(text):
        body = " ".join(html.unescape(text).split("\n")).strip()
        tokens = np.array(list(f"\n {body} ".encode()))
        return outputs(*run_column_layers(embedding, [layer], tokens), head, tokens[1:])

    return Family(folder, REVIEWS, expected)


def nvidia_bytes(text):
    # Entities are expanded last, so an escaped tag or accent survives.
    untagged = re.sub(r"<[^>\n]*>", " ", text)
    plain = "".join(letter if letter.isascii() else TRANSLITERATED[letter] for letter in untagged)
    body = " ".join(html.unescape(plain).split())
    return np.array(list(f"\n {body} ".encode()))


def nvidia_classifier(rng, kind, featurizer, rows, depth):
    linear = {"weight": noise(rng, 1, HIDDEN), "bias": noise(rng, 1)}
    if kind == "transferred":
        return {"classifier": dict(tensors(linear)), "lm_encoder": featurizer}
    if kind == "early":
        return {"classifier": dict(tensors(linear)), **featurizer}
    classifier = tensors(linear) | {"neurons": None, "thresholds": torch.tensor([0.5])}
    args = argparse.Namespace(
        model="mLSTM",
        data_size=rows,
        emsize=7,
        nhid=HIDDEN,
        nlayers=depth,
        tokenizer_type="CharacterLevelTokenizer",
        process_fn="process_str",
        classes=["label"],
        thresholds=[("label", np.float64(0.5))],
    )
    return {"sd": {"lm_encoder": featurizer, "classifier": classifier}, "args": args}


def write_nvidia(folder, *, seed, normed=False, rows=257, depth=1, dtype=np.float32, classifier=None):
    rng = np.random.default_rng(seed)
    names = {"x": "w_ih", "h": "w_hh", "mx": "w_mih", "mh": "w_mhh"}
    rnn = {}
    for n in range(depth):
        for part, (fan_in, fan_out) in sizes(HIDDEN if n else 7).items():
            key = f"rnns.{n}.{names[part]}"
            if normed:
                rnn |= {f"{key}_g": gains(rng, fan_out, 1), f"{key}_v": noise(rng, fan_out, fan_in)}
            else:
                rnn[key] = noise(rng, fan_out, fan_in, scale=1.5 / fan_in**0.5)
        rnn |= {f"rnns.{n}.{name}": noise(rng, 4 * HIDDEN, scale=0.5) for name in ("b_ih", "b_hh")}
    rnn = {key: array.astype(dtype) for key, array in rnn.items()}
    embedding = noise(rng, rows, 7).astype(dtype)
    checkpoint = {"encoder": {"encoder": tensors({"weight": embedding}), "rnn": tensors(rnn)}}
    head = None
    if classifier:
        checkpoint = nvidia_classifier(rng, classifier, checkpoint, rows, depth)
    else:
        decoder = {"weight": noise(rng, rows, HIDDEN).astype(dtype), "bias": noise(rng, rows).astype(dtype)}
        checkpoint["decoder"] = tensors(decoder)
        head = decoder["weight"].T, decoder["bias"]
    path = made(folder) / ("classifier.pt" if classifier else "lang_model.pt")
    # The published files are older than PyTorch's zip format.
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)

    def expected(text):
        # A 257th row means that padding took token 0.
        tokens = nvidia_bytes(text) + (rows - 256)
        # Features are taken one step early: the closing space is scored but never fed.
        steps = wide(embedding)[tokens[:-1]]
        for n in range(depth):
            matrices = {part: row_matrix(rnn, f"rnns.{n}.{name}") for part, name in names.items()}
            bias = wide(rnn[f"rnns.{n}.b_ih"]) + wide(rnn[f"rnns.{n}.b_hh"])
            steps, cell = recur(steps, matrices, bias, "ifuo")
        return outputs(steps, cell, head, tokens[1:])

    return Family(path, REVIEWS, expected)


FAMILIES = {
    "churchlab-one-layer": partial(write_churchlab, depth=1),
    "churchlab-four-layers": partial(write_churchlab, depth=4),
    "jax-unirep": partial(write_jax_unirep, depth=4),
    "jax-unirep-headless": partial(write_jax_unirep, depth=1, with_head=False),
    "tape-bare": partial(write_tape, with_head=False),
    "tape-lm": partial(write_tape, with_head=True),
    "openai": write_openai,
    "nvidia-plain": partial(write_nvidia, seed=40),
    "nvidia-weight-normed": partial(write_nvidia, seed=41, normed=True, depth=2),
    "nvidia-fp16": partial(write_nvidia, seed=42, normed=True, dtype=np.float16),
    "nvidia-256-rows": partial(write_nvidia, seed=43, rows=256),
    "nvidia-transferred": partial(write_nvidia, seed=44, classifier="transferred"),
    "nvidia-finetuned": partial(write_nvidia, seed=45, classifier="finetuned"),
    "nvidia-256-rows-transferred": partial(write_nvidia, seed=46, rows=256, classifier="early"),
}
