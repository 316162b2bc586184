"""`bench accuracy` on gradients as people save them. Each form must give the plain one's result."""

import json
import pickle
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import lpcoll
from lpcoll.bench.__main__ import main

SHAPES = {"0.bias": (48,), "0.weight": (48, 40), "2.weight": (40, 48), "10.scale": ()}


def gradients(rank):
    """Values that both bfloat16 and float16 hold. The ranks nearly agree on the bias."""
    random = np.random.default_rng(rank)
    tensors = {name: random.integers(-100, 100, shape) for name, shape in SHAPES.items()}
    tensors["0.bias"] = np.arange(48) * 4 + random.integers(2, size=48)
    return {name: np.asarray(x / 64, np.float32) for name, x in tensors.items()}


RANKS = [gradients(rank) for rank in range(3)]
STACKED = {name: np.stack([each[name] for each in RANKS]) for name in SHAPES}
ROWS = np.stack([np.concatenate([x.ravel() for x in each.values()]) for each in RANKS])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch")


def last_row(*inputs):
    flags = ["--codec", "int4", "--algorithm", "direct", "--json", "run.json"]
    assert main(["accuracy", "--input", *inputs, *flags]) == 0
    return json.loads(Path("run.json").read_text())["rows"][-1]


def assert_is_of(row, ranks):
    """Compare with the definitions, on the result of lpcoll.simulate."""
    lists = [[np.atleast_1d(x) for x in each.values()] for each in ranks]
    results = lpcoll.simulate(lists, codec="int4", algorithm="direct")
    stacks = [np.array(each, np.float64) for each in zip(*lists, strict=True)]
    errors = np.array([np.sum((y - x.sum(0)) ** 2) for x, y in zip(stacks, results, strict=True)])
    noises = np.array([len(x) * x.var(0, ddof=1).sum() for x in stacks])
    energy = sum(np.sum(x.sum(0) ** 2) for x in stacks)
    assert row["ranks"] == len(ranks)
    assert row["error"] == pytest.approx(np.sqrt(errors.sum() / energy))
    sizes = [y.size for y in results]
    assert row["added_variance"] == pytest.approx(np.average(errors / noises, weights=sizes))
    if len(stacks) > 1:
        assert row["worst_added_variance"] == pytest.approx(max(errors / noises))


def each_rank(save, suffix, ranks=RANKS):
    names = [f"rank{rank}{suffix}" for rank in range(len(ranks))]
    for name, tensors in zip(names, ranks, strict=True):
        save(name, tensors)
    return names


def savez(name, tensors):
    np.savez(name, **tensors)


def save_safetensors(name, tensors):
    pytest.importorskip("safetensors.numpy", reason="needs safetensors").save_file(tensors, name)


def cast(tensors, dtype):
    return {name: x.astype(dtype) for name, x in tensors.items()}


def labelled(pattern):
    return {pattern.format(r, name): x for r, each in enumerate(RANKS) for name, x in each.items()}


def test_the_table_names_the_tensor_that_gains_most_variance(capsys):
    row = last_row(*each_rank(savez, ".npz"))
    assert_is_of(row, RANKS)
    assert row["worst_variance_tensor"] == "0.bias" != row["worst_tensor"]
    output = capsys.readouterr().out
    assert "3 ranks, with 4 tensors, reduced as a list" in output
    cells = output.splitlines()[-1].split()
    assert float(cells[6].rstrip("%")) == pytest.approx(100 * row["added_variance"], rel=0.01)
    assert cells[-2:] == [f"{row['worst_added_variance']:.0%}", "0.bias"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("save", "suffix"), [(savez, ".npz"), (save_safetensors, ".safetensors")])
def test_a_file_for_each_rank(save, suffix, dtype):
    step = {"step": np.array(7), "seen": np.arange(5)}
    names = each_rank(save, suffix, [cast(each, dtype) | step for each in RANKS])
    for inputs in (names, [",".join(names)], ["."]):
        assert_is_of(last_row(*inputs), RANKS)


@pytest.mark.parametrize(
    "pattern",
    [
        "rank{}/{}",
        "Rank_{}.{}",
        "{1}.rank{0}",
        "{}/{}",
        "{1}/{0}",
        "gpu{}/{}",
        "batches/{}/{}",
        "batch{}.{}",
        "gpu{}_{}",
    ],
)
def test_ranks_in_the_names(pattern):
    savez("all.npz", labelled(pattern) | {"loss": np.array(2.5)})
    row = last_row("all.npz")
    assert_is_of(row, RANKS)
    assert row["worst_variance_tensor"] == "0.bias"


@pytest.mark.parametrize(
    ("weight", "gradient"),
    [("{}", "{}.grad"), ("{}/weight", "{}/grad"), ("params/{}", "named_grads/{}")],
)
def test_weights_beside_the_gradients_are_left_out(weight, gradient, capsys):
    ranks = [
        {gradient.format(name): x for name, x in each.items()}
        | {weight.format(name): x + 9 for name, x in RANKS[0].items()}
        for each in RANKS
    ]
    assert_is_of(last_row(*each_rank(savez, ".npz", ranks)), RANKS)
    assert f"Left out, as no rank's gradient: {weight.format('0.bias')}" in capsys.readouterr().out


def test_a_number_named_like_a_gradient_hides_no_tensor():
    savez("all.npz", labelled("rank{}/{}") | {"max_grad": np.array(2.5)})
    assert_is_of(last_row("all.npz"), RANKS)


@pytest.mark.parametrize("rows", [8, 40])
def test_a_guess_at_the_first_axis_is_named(rows, capsys):
    matrix = np.random.default_rng(0).standard_normal((rows, 256), np.float32)
    with open("saved", "wb") as file:
        np.savez(file, a=matrix, b=matrix) if rows == 8 else np.save(file, matrix)
    last_row("saved")
    assert f"read as {rows} ranks. If the file holds one" in capsys.readouterr().out
    last_row("saved", "--stacked")
    assert "--no-stacked" not in capsys.readouterr().out


def test_tensors_stacked_by_rank():
    savez("all.npz", STACKED)
    assert_is_of(last_row("all.npz", "--stacked"), RANKS)
    savez("all.npz", STACKED | {"10.scale": STACKED["10.scale"][:, None]})
    assert_is_of(last_row("all.npz"), RANKS)


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.save(file, ROWS),
        lambda file: np.save(file, np.asfortranarray(ROWS.astype(">f4"))),
        lambda file: np.save(file, ROWS.astype(ml_dtypes.bfloat16)),
        lambda file: np.save(file, ROWS[:, None]),
        lambda file: np.savez(file, ROWS),
        lambda file: np.savez(file, *ROWS),
        lambda file: np.savez_compressed(file, gradients=ROWS, weights=ROWS + 1),
        lambda file: np.savez(file, **{f"rank{rank}": row for rank, row in enumerate(ROWS)}),
        lambda file: np.savez(file, **{f"grad_{rank}": row for rank, row in enumerate(ROWS)}),
    ],
)
def test_flat_rows_under_any_name(save):
    with open("saved", "wb") as file:
        save(file)
    assert_is_of(last_row("saved"), [{"": row} for row in ROWS])


def test_a_folder_is_read_in_the_order_of_its_ranks():
    rows = np.random.default_rng(0).standard_normal((11, 300), np.float32)
    each_rank(np.save, ".npy", rows)
    assert_is_of(last_row(".", "--ranks", "3"), [{"": row} for row in rows[:3]])


def test_a_missing_gradient_is_zeros(capsys):
    fewer = {name: x for name, x in RANKS[0].items() if name != "2.weight"}
    row = last_row(*each_rank(savez, ".npz", [fewer, *RANKS[1:]]))
    assert_is_of(row, [RANKS[0] | {"2.weight": np.zeros((40, 48), np.float32)}, *RANKS[1:]])
    assert "no gradient: 2.weight" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ranks", "cause"), [(RANKS[:1], "needs each rank's own"), (RANKS[:1] * 3, "no_sync()")]
)
def test_added_variance_needs_ranks_that_differ(ranks, cause, capsys):
    row = last_row(*each_rank(savez, ".npz", ranks))
    assert row["error"] > 0
    assert row["added_variance"] is row["worst_added_variance"] is None
    assert cause in capsys.readouterr().out


def test_a_tensor_that_differs_only_by_rounding_does_not_swamp_added_variance():
    shared = np.linspace(1, 2, 48, dtype=np.float32)
    ranks = [each | {"z": shared + np.float32(rank * 2e-7)} for rank, each in enumerate(RANKS)]
    with_it = last_row(*each_rank(savez, ".npz", ranks))["added_variance"]
    assert with_it == pytest.approx(last_row(*each_rank(savez, ".npz"))["added_variance"], rel=0.2)


def test_numbered_arrays_of_different_shapes_are_one_ranks_tensors():
    savez("one.npz", {f"grad_{n}": x for n, x in enumerate(RANKS[0].values())})
    assert last_row("one.npz")["worst_tensor"].startswith("grad_")


def test_equal_layers_of_one_rank_are_not_taken_for_ranks():
    layers = {f"{n}.weight": x for n, x in enumerate(np.ones((3, 64, 64), np.float32))}
    savez("one.npz", layers)
    assert last_row("one.npz", "--no-stacked")["ranks"] == 2
    assert last_row("one.npz", "--stacked")["ranks"] == 64


TORCH_FORMS = {
    "dicts": lambda ranks: ranks,
    "lists": lambda ranks: tuple([None, *each.values()] for each in ranks),
    "pairs": lambda ranks: [list(each.items()) for each in ranks],
    "by number": lambda ranks: dict(enumerate(ranks)),
    "by name": lambda ranks: {name: [each[name] for each in ranks] for name in SHAPES},
    "nested": lambda ranks: [{"net": each, "frozen": None} for each in ranks],
    "wrapped": lambda ranks: {"step": 3, "model": ranks[0], "grads": ranks},
    "bfloat16": lambda ranks: [{n: x.bfloat16() for n, x in each.items()} for each in ranks],
    "float16": lambda ranks: [{n: x.half() for n, x in each.items()} for each in ranks],
    "tracked": lambda ranks: [{n: x.requires_grad_() for n, x in each.items()} for each in ranks],
    "sparse": lambda ranks: [{n: x.to_sparse() for n, x in each.items()} for each in ranks],
    "transposed": lambda ranks: [
        {n: x.t().contiguous().t() for n, x in each.items()} for each in ranks
    ],
}


def as_tensors(torch):
    return [{name: torch.tensor(x) for name, x in each.items()} for each in RANKS]


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_what_torch_saves(form, torch):
    torch.save(TORCH_FORMS[form](as_tensors(torch)), "all.pt")
    assert_is_of(last_row("all.pt"), RANKS)


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_saved_from_gpus(zipped, torch, monkeypatch):
    def save(name, tensors):
        torch.save(tensors, name, _use_new_zipfile_serialization=zipped)

    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        names = each_rank(save, ".pth", as_tensors(torch))
    assert b"cuda:7" in Path(names[0]).read_bytes()
    assert_is_of(last_row(*names), RANKS)


def refusal(capsys, *inputs):
    assert main(["accuracy", "--input", *inputs]) == 2
    output, error = capsys.readouterr()
    assert output == ""
    return error


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_numpy_objects_are_never_unpickled(capsys):
    np.save("dict.npy", {"w": Touch()})
    np.savez("dict.npz", w=ROWS, frozen=Touch())
    assert "np.savez(file, **gradients)" in refusal(capsys, "dict.npy")
    assert "cannot read frozen in dict.npz" in refusal(capsys, "dict.npz")
    assert not Path("unpickled").exists()


def test_mistakes_in_torch_files(torch, capsys):
    layer = torch.nn.Linear(3, 2)
    torch.save({"w": Touch()}, "object.pt")
    Path("plain.pkl").write_bytes(pickle.dumps(Touch()))
    torch.save(layer, "module.pt")
    torch.save({name: p.grad for name, p in layer.named_parameters()}, "cleared.pt")
    torch.save({"model_state_dict": layer.state_dict()}, "checkpoint.pt")
    torch.save([torch.ones(3, device="meta")], "meta.pt")
    Path("cut.pt").write_bytes(Path("checkpoint.pt").read_bytes()[:-40])
    for name, cause in {
        "object.pt": "pickled objects",
        "plain.pkl": "pickled objects",
        "module.pt": "torch.nn.modules.linear.Linear",
        "cleared.pt": "before zero_grad()",
        "checkpoint.pt": "a checkpoint of weights",
        "meta.pt": "without plain values",
        "cut.pt": "is not a .npy file",
    }.items():
        assert cause in refusal(capsys, name)
    assert not Path("unpickled").exists()

    torch.save(dict(layer.named_parameters()), "weights.pt")
    last_row("weights.pt", "--no-stacked")
    assert "is it weights?" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (RANKS[1] | {"0.bias": np.ones(47)}, "0.bias has shape [48] in rank0.npz, and [47] in"),
        ({f"module.{n}": x for n, x in RANKS[1].items()}, "0.bias against module.0.bias"),
        (RANKS[1] | {"2.weight": np.full((40, 48), np.inf)}, "in 2.weight"),
        (cast(RANKS[1], np.complex64), "0.bias in rank1.npz is complex"),
        (cast(RANKS[1], np.int16), "only int16"),
    ],
)
def test_a_rank_that_does_not_fit_is_named(other, cause, capsys):
    assert cause in refusal(capsys, *each_rank(savez, ".npz", [RANKS[0], other]))


def test_other_mistakes_are_named(capsys, monkeypatch):
    savez("one.npz", RANKS[0])
    savez("layer.npz", {"weight": np.ones((64, 8)), "bias": np.ones(64)})
    savez("stray.npz", labelled("rank{}/{}") | {"mean": np.ones(3)})
    save_safetensors("one.safetensors", RANKS[0])
    Path("cut.safetensors").write_bytes(Path("one.safetensors").read_bytes()[:-4])
    Path("empty").mkdir()
    with zipfile.ZipFile("packed.zip", "w") as archive:
        archive.write("one.safetensors")
    for inputs, cause in {
        "layer.npz": "first axis of 64: give --stacked",
        "stray.npz": "mean belongs to none",
        "one.npz --stacked": "do not share their first axis",
        "one.npz one.npz": "one.npz twice",
        "one.npz --tensors tensors.json": "leave --tensors out",
        ". --json one.npz": "the same file",
        "cut.safetensors": "is not a .npy file",
        "packed.zip": "unpack it first",
        "empty": "the folder empty has no",
    }.items():
        assert cause in refusal(capsys, *inputs.split())
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert "pip install safetensors" in refusal(capsys, "one.safetensors")


def test_the_file_of_tensors_as_people_write_it(capsys):
    np.save("rows.npy", ROWS)
    flags = ["rows.npy", "--tensors", "tensors.json", "--separate"]
    tensors = [{"name": name, "count": float(np.prod(shape))} for name, shape in SHAPES.items()]
    text = json.dumps({"format": 1, "tensors": tensors})
    for mistake, cause in {
        text.replace("48.0", "null"): "0.bias's count is null",
        text.replace("48.0", "-48"): "0.bias's count is -48",
        text.replace("count", "size"): "'count' is missing",
        text.replace("}]", "},]"): "line 1 column",
    }.items():
        Path("tensors.json").write_text(mistake)
        assert cause in refusal(capsys, *flags)
    Path("tensors.json").write_text(text)
    assert_is_of(last_row(*flags), RANKS)
