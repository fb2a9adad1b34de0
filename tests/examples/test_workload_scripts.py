"""The scripts for text, colour images, hospitals and a transformer, on small generated files."""

import runpy
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import fedrobust as fr
from fedrobust.cli import comparison
from fedrobust.data.named import HEART_FILES
from tests.examples.test_scripts import run
from tests.support.files import ROOT, local_copy

pytestmark = pytest.mark.usefixtures("no_kernels", "no_report", "in_tmp_path")

RULES = ["FedAvg", "equal weights", "min-max"]


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr("fedrobust.runtime.placement.usable_cores", lambda: 1)


def functions(name):
    return runpy.run_path(str(ROOT / f"simulations/{name}.py"))


def tables(name, *flags):
    """Return each table's cells, by their row's first."""
    assert run(name, *flags) == 0
    assert Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG")
    found = []
    for section in Path(f"out/{name}.md").read_text(encoding="utf-8").split("## ")[1:]:
        rows = [it[2:-2].split(" | ") for it in section.splitlines() if it.startswith("| ")]
        found.append({first: cells for first, *cells in rows[1:]})
    return found


def mean(cell):
    return float(cell.partition("±")[0])


def write_play(texts):
    Path("play.txt").write_text("\n\n".join(f"{role}:\n{text}" for role, text in texts.items()))
    return "play.txt"


def test_the_gru_learns_what_no_bigram_can():
    play = write_play({f"ROLE {role}": "aabb" * (380 + 20 * role) for role in range(6)})
    (errors,) = tables("shakespeare", "--data", play, "--rounds", 6)
    assert mean(errors["bigram"][0]) == pytest.approx(50, abs=1)
    assert mean(errors["bigram"][-1]) == pytest.approx(2, abs=0.05)
    for rule in RULES:
        assert mean(errors[rule][0]) < 10
        assert 1 < mean(errors[rule][-1]) < 1.8


def test_the_bigram_is_fitted_on_the_training_roles_and_scored_on_the_others():
    random, script = np.random.default_rng(0), functions("shakespeare")
    texts = {  # out of order, and with a last window that is padded
        role: "".join(random.choice(list("abc"), 1510 + 90 * index, p=random.dirichlet([2] * 3)))
        for index, role in enumerate("FBEADC")
    }
    data = fr.load(write_play(texts))
    result = fr.simulate(data, "char-gru", "constant", split="users", progress=False)
    roles = {it: result.users["user"][result.users["split"] == it] for it in ("train", "test")}
    after = defaultdict(Counter)
    for role in roles["train"]:
        for last, following in pairwise(texts[role] + "\n"):
            after[last][following] += 1
    wanted = [
        np.mean([after[a].most_common(1)[0][0] != b for a, b in pairwise(texts[role] + "\n")])
        for role in roles["test"]
    ]
    assert script["bigram"](data, result)["error"] == pytest.approx(wanted)


def test_the_cnn_tells_colours_apart():
    labels = np.arange(1200) % 3
    colours = 255 * np.eye(3, dtype=np.uint8)[labels]
    np.savez("colours.npz", images=np.tile(colours[:, :, None, None], (16, 16)), labels=labels)
    (errors,) = tables("cifar10", "--data", "colours.npz", "--rounds", 14)
    assert max(mean(errors[rule][0]) for rule in RULES) < mean(errors["constant"][0]) - 30


def test_a_gap_has_students_interval_over_the_seeds():
    tails = {"FedAvg": [0.5, 0.6, 0.7], "other": [0.49, 0.58, 0.67]}
    scores = {name: [{"error": np.array([it])} for it in runs] for name, runs in tails.items()}
    (table,) = comparison.compared(scores, "user", "").tables
    # The gaps have a spread of 1 point, and t is 4.303 with two degrees of freedom.
    assert table.rows[1] == ["other", "58.00±9.00", "58.00±9.00", "-2.00 (-4.48 to +0.48)"]


@pytest.fixture
def hospitals():
    """The ill have higher readings, but each hospital has its own idea of high."""
    random = np.random.default_rng(0)
    for index, name in enumerate(HEART_FILES):
        rows = np.ones((14, 14))
        rows[:, 13] = np.arange(14) % 2
        rows[:, [0, 1, 3, 4, 5, 7, 8, 9]] = 30 * index + 10 * rows[:, 13:] + random.random((14, 8))
        rows[:, 2], rows[:, 6] = 1 + index, index % 3
        np.savetxt(name, rows, "%g", ",")
    return "."


def test_each_hospital_is_standardised_by_itself(hospitals):
    accuracy, auc, flamby = tables("hospitals", "--data", hospitals, "--splits", 1)
    assert list(accuracy) == list(auc) == [*RULES, "local", "central", "constant"]
    for rule in RULES:
        assert accuracy[rule][:5] == ["100.00"] * 5
        assert auc[rule] == ["100.00"] * 4
    assert auc["constant"] == ["50.00"] * 4
    assert flamby["FedAvg, va"] == ["5", "100.0", "64.0", "21.5", "yes"]


def test_a_figure_is_within_noise_up_to_two_standard_errors_from_flambys():
    script = functions("hospitals")
    ours = {name: np.array([[0.815, 0.0, 0.65, 0.55]]) for name in script["FLAMBY"]}
    table = script["beside_flamby"](ours, dict.fromkeys(script["FLAMBY"]["FedAvg"], 100))
    assert [row[-2:] for row in table.rows[:4]] == [
        ["4.4", "yes"], ["4.5", "NO"], ["4.8", "yes"], ["4.8", "yes"],
    ]  # fmt: skip


def test_a_split_keeps_each_hospitals_share_of_the_ill(hospitals):
    data, draw = fr.load(hospitals), functions("hospitals")["draw_test_rows"]
    splits = np.array([draw(data, seed) for seed in range(20)])
    ill = (splits & (data.labels == 1)).reshape(20, 4, 14).sum(axis=2)
    assert set(splits.reshape(20, 4, 14).sum(axis=2).flat) == {5}
    assert set(ill.flat) == {2, 3}
    assert splits.any(axis=0).all()


def test_on_flambys_own_split_the_real_hospitals_are_within_noise_of_its_figures(monkeypatch):
    from sklearn.model_selection import train_test_split

    monkeypatch.setattr(comparison, "RULES", {"FedAvg": "fedavg"})  # it has none for the others
    data, script = fr.load(local_copy("heart")), functions("hospitals")
    is_test = np.zeros(len(data.labels), bool)
    for rows in np.split(np.arange(len(is_test)), data.offsets[1:-1]):
        ill = data.labels[rows]
        shares = {"train_size": 0.66, "test_size": 1 - 0.66}
        stratify = ill if np.bincount(ill).min() > 2 else None
        is_test[train_test_split(rows, random_state=43, stratify=stratify, **shares)[1]] = True
    scores = script["scores_of"](*script["train"](data, is_test, seed=0))
    for method, published in script["FLAMBY"].items():
        (ours,), theirs = scores[method], np.array(list(published.values()))
        assert ours["examples"].tolist() == [104, 89, 16, 45]
        noise = np.sqrt(theirs * (1 - theirs) / ours["examples"])
        assert (np.abs(ours["accuracy"] - theirs) < 1.96 * noise).all(), method


@pytest.mark.slow
@pytest.mark.xdist_group("transformers")
def test_lora_learns_the_final_mark_without_seeing_it_and_stores_little():
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "so", "who", "alas", "goes", "there"]
    vocabulary = {word: token for token, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("tiny")
    transformers.set_seed(0)
    config = transformers.BertConfig(
        vocab_size=4000, hidden_size=128, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=32, initializer_range=0.1,
    )  # fmt: skip
    transformers.BertModel(config).save_pretrained("tiny")
    long = "and so on, " * 120 + "in a sentence that is too long. "
    speech = long + "So, goes there. Who goes there? Alas; goes there!\n" * 8
    play = write_play({f"ROLE {role}": speech for role in range(6)})

    found = functions("finetune_transformer")["sentences"](fr.load(play), 6)
    wanted = {("So goes there", 0), ("Who goes there", 1), ("Alas goes there", 2)}
    assert ({it[:2] for it in found}, len(found)) == (wanted, 6 * 24)
    errors, sizes = tables("finetune_transformer", "--data", play, "--model", "tiny", "--rounds", 6)
    assert [errors[it][0] for it in (*RULES, "constant")] == ["0.00"] * 3 + ["66.67"]
    assert float(sizes["checkpoint"][1]) <= 5 < 100 < float(sizes["whole model"][1])


def test_quick_teaches_the_gru_more_than_a_bigram_knows():
    data = fr.load(write_play({f"ROLE {role}": "aabb" * 400 for role in range(3)}))
    result = fr.simulate(data, preset="quick", rounds=12, progress=False)
    assert result.summary["mean_error"] < 0.1


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("shakespeare", ["--data", "table.npz"], "not a text of speeches"),
        ("hospitals", ["--data", "table.npz"], "does not hold the four hospitals"),
        ("cifar10", ["--seeds", 0], "--seeds: must be at least 1"),
    ],
)
def test_bad_input_is_one_line(name, flags, message, capsys):
    np.savez("table.npz", x=np.eye(8), y=np.arange(8) % 2, users=np.arange(8) // 4)
    assert run(name, *flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
