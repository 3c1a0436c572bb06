import pickle

import numpy as np
import pytest
import torch

from mlstm_families import FAMILIES
from support import relative_l2
from trifuse.engines import InputError, load
from trifuse.export import export
from trifuse.tools import run


@pytest.mark.parametrize("write", FAMILIES.values(), ids=FAMILIES)
def test_each_family_gives_what_its_own_equations_give(tmp_path, write):
    family = write(tmp_path / "source")
    model = load(export(family.path, tmp_path / "b").path)
    expected = [family.expected(text) for text in family.samples]
    has_head = expected[0]["log_likelihood"] is not None
    result = model.embed(family.samples, per_position=True, log_likelihood=has_head)
    for index, each in enumerate(expected):
        for name in each.keys() - (set() if has_head else {"log_likelihood"}):
            assert relative_l2(getattr(result, name)[index], each[name]) < 1e-5, (name, index)

    state = model.embed([text[:3] for text in family.samples[::3]], keep_state=True).state
    resumed = model.embed([text[3:] for text in family.samples[::3]], state=state)
    assert relative_l2(resumed.h_avg, result.h_avg[::3]) < 1e-5
    if not has_head:
        with pytest.raises(InputError, match="has no language-model head"):
            model.embed(family.samples, log_likelihood=True)


@pytest.mark.filterwarnings("ignore")
def test_tape_itself(tmp_path):
    from tape import TAPETokenizer, UniRepConfig, UniRepForLM

    torch.manual_seed(0)
    theirs, sequence = UniRepForLM(UniRepConfig(hidden_size=24)).eval(), "MKVLAGXW"
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    theirs.save_pretrained(tmp_path)
    tokens = torch.from_numpy(TAPETokenizer("unirep").encode(sequence))[None]
    with torch.no_grad():
        scores, h_steps, pooled = theirs(tokens)[0], *theirs.unirep(tokens)
    ours = load(export(tmp_path, tmp_path / "b").path).embed([sequence], per_position=True, log_likelihood=True)
    assert relative_l2(ours.h_steps[0], h_steps[0].numpy()) < 1e-5
    assert relative_l2(np.hstack([ours.h_final, ours.c_final]), pooled.numpy()) < 1e-5
    assert ours.log_likelihood[0] == pytest.approx(
        scores[0].log_softmax(1)[range(9), tokens[0, 1:] - 1].sum().item(), 1e-5
    )


def test_a_model_of_text_reads_each_line_as_it_is(tmp_path):
    family, lines = FAMILIES["openai"](tmp_path / "source"), ["> not a header", "; nor a comment, café"]
    (tmp_path / "in.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    run(export(family.path.parent, tmp_path / "b").path, tmp_path / "in.txt", tmp_path / "out.npz")
    result = np.load(tmp_path / "out.npz")
    assert list(result["ids"]) == ["1", "3"]
    assert relative_l2(result["c_final"], [family.expected(line)["c_final"] for line in lines]) < 1e-5


def test_churchlabs_files_where_a_name_cannot_have_a_colon(tmp_path):
    family = FAMILIES["churchlab-four-layers"](tmp_path / "source")
    for file in list(family.path.iterdir()):
        file.rename(file.with_name(file.name.replace(":", "_")))
    h_avg = load(export(family.path, tmp_path / "b").path).embed(["MKV"]).h_avg
    assert relative_l2(h_avg[0], family.expected("MKV")["h_avg"]) < 1e-5


@pytest.mark.parametrize(
    ("name", "lost"), [("openai", "4.npy"), ("churchlab-one-layer", "rnn_mlstm_mlstm_gh:0.npy")]
)
def test_a_file_that_is_missing_is_named(tmp_path, name, lost):
    folder = FAMILIES[name](tmp_path / "source").path
    (folder / lost).unlink()
    with pytest.raises(InputError, match=f"has no array '{lost.partition('.')[0].removesuffix(':0')}'"):
        export(folder, tmp_path / "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays: arrays.pop("mlstm.1.gh"), "has no array 'mlstm.1.gh'"),
        (lambda arrays: arrays.clear(), "holds no mLSTM"),
        (lambda arrays: arrays.update({"mlstm.0.wh": arrays["mlstm.0.wh"].T}), "shape 20x80, got float32 80x20"),
        (lambda arrays: arrays["mlstm.0.b"].fill(np.nan), "'mlstm.0.b' holds NaN"),
        (lambda arrays: arrays.update({"mlstm.0.peephole": np.ones(3)}), "'mlstm.0.peephole' is not part"),
        (lambda arrays: arrays.update(embedding=np.array([print])), "cannot be read"),
    ],
    ids=["missing", "empty", "transposed", "nan", "unknown", "pickled"],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_key(sources, tmp_path, change, message):
    arrays = dict(np.load(sources / "model_weights.npz"))
    change(arrays)
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=message):
        export(tmp_path / "bad.npz", tmp_path / "b")


def test_a_pickle_is_refused_with_the_way_to_convert_it(tmp_path):
    (tmp_path / "model_weights.pkl").write_bytes(pickle.dumps([np.ones(3)]))
    with pytest.raises(InputError, match=r"a pickle is never executed; .*numpy\.savez"):
        export(tmp_path, tmp_path / "b")
