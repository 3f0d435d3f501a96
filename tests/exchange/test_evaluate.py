"""`advjury evaluate`, against counts made by hand and scikit-learn's AUROC."""

import csv
import json

import numpy as np
import pytest
import torch
from scipy.stats import beta
from sklearn.metrics import roc_auc_score

import advjury
from advjury.attacks import FGSM, DeepFool
from advjury.errors import DataWarning, InputError
from tests.exchange.inputs import GUARD, LABELS, PIXELS, X, Y, write_files
from tests.helpers import command


def rounded(x):
    return (255 * x).round() / 255


@pytest.fixture(scope="module")
def guard():
    return advjury.Guard.load(GUARD, false_alarm_rate=0.3)


@pytest.fixture(scope="module")
def attacked(guard):
    """One attack that is easy to spot, and a shift that moves some bands to another class's place."""
    shifted = torch.where((torch.arange(30) % 4 == 3).view(-1, 1, 1, 1), X.roll(4, 2), X)
    return [rounded(FGSM(eps=64 / 255)(guard.classifier, X, Y)), shifted]


def by_hand(guard, sets, clean=X, labels=Y):
    verdicts, lowest = list(map(guard, sets)), []
    for row, label in enumerate(labels):
        if scores := [float(v.score[row]) for v in verdicts if v.label[row] != label]:
            lowest.append(min(scores))
    natural = guard(clean).score.tolist()
    return {
        "images": len(labels),
        "fooled": len(lowest),
        "caught": sum(score > guard.threshold for score in lowest) / len(lowest),
        "auroc": roc_auc_score([0] * len(natural) + [1] * len(lowest), natural + lowest),
    }


def assert_has(row, expected):
    assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-9)


def test_each_set_and_all_together_in_every_format(guard, attacked, tmp_path, capsys):
    np.savez_compressed(tmp_path / "both.npz", x=PIXELS, y=LABELS, x_adv=attacked[0].numpy())
    folder = write_files(tmp_path / "weak", attacked[1], [f"{row:03}.png" for row in range(30)])
    files = ["--clean", tmp_path / "both.npz", "--attacked", tmp_path / "both.npz", folder]

    def printed(form):
        assert command("evaluate", GUARD, *files, "--false-alarm-rate=30%", "--format", form) == 0
        return capsys.readouterr().out

    result, rejected = json.loads(printed("json")), int(guard(X).rejected.sum())
    assert result["false_alarms"] == rejected / 30
    assert result["false_alarms_high"] == pytest.approx(
        beta.ppf(0.975, rejected + 1, 30 - rejected)
    )
    for row, images in zip(result["attacked"], attacked, strict=True):
        assert_has(row, by_hand(guard, [images]))
        assert row["linf"] == pytest.approx(float((images - X).abs().max()))
        assert row["paired"] and not row["rounded"]
    assert row["auroc_low"] < row["auroc"] < row["auroc_high"]
    assert_has(result["together"], by_hand(guard, attacked))
    *_, last = csv.DictReader(printed("csv").splitlines())
    assert (last["name"], float(last["auroc"])) == ("together", result["together"]["auroc"])
    assert f"{rejected} of 30 clean images" in (table := printed("table")) and "64/255" in table


def test_folders_pair_by_name_whatever_their_order_and_extent(guard, attacked, tmp_path):
    clean = write_files(tmp_path, X, [f"val/{LABELS[row]}/{row}.bmp" for row in range(30)])
    write_files(clean / "adv/strong", attacked[0][:20])
    write_files(clean / "adv/weak", attacked[1], [f"{row}.png" for row in range(30)])
    result = advjury.evaluate(guard, clean, clean / "adv")
    assert result["clean_images"] == 30
    strong, weak = result["attacked"]
    assert_has(strong, by_hand(guard, [attacked[0][:20]], labels=Y[:20]))
    assert_has(weak, by_hand(guard, attacked[1:]) | {"name": str(clean / "adv/weak")})


def test_unpaired_sets_need_labels(guard, attacked, tmp_path):
    clean, others = (X[:14], Y[:14]), (attacked[0][14:], Y[14:])
    expected = by_hand(guard, others[:1], X[:14], Y[14:]) | {"paired": False}
    folder = write_files(
        tmp_path, others[0], [f"{y}/new{n}.png" for n, y in enumerate(LABELS[14:])]
    )
    for source in (others, folder):
        with pytest.warns(DataWarning, match="without pairs"):
            assert_has(advjury.evaluate(guard, clean, source)["attacked"][0], expected)
    with pytest.raises(InputError, match=r"16 images for 14 clean ones.*true labels"):
        advjury.evaluate(guard, clean, others[0])
    ids = {"x_adv": attacked[0][[7, 2]], "ids": [7, 2]}
    (row,) = advjury.evaluate(guard, clean, {"two": ids})["attacked"]
    assert_has(row, by_hand(guard, [ids["x_adv"]], X[:14], Y[[7, 2]]) | {"paired": True})


def test_wrong_pairs_are_refused_unless_labels_came_along(guard, attacked):
    mild, order = rounded(FGSM(eps=4 / 255)(guard.classifier, X, Y)), torch.arange(30).roll(1)
    for wrong in (mild[order], (mild[order], Y), mild[[3, 1, 2, 0, *range(4, 30)]]):
        with pytest.raises(InputError, match=r"row \d+ is unlike its clean image"):
            advjury.evaluate(guard, (X, Y), wrong)
    with pytest.raises(InputError, match="30 labels differ"):
        advjury.evaluate(guard, (X, Y), (mild, (Y + 1) % 3))
    with pytest.warns(DataWarning, match="without pairs"):
        (row,) = advjury.evaluate(guard, X, (mild[order], Y[order]))["attacked"]
    assert row["fooled"] == int((guard(mild).label != Y).sum())
    assert advjury.evaluate(guard, X, mild[order], pairing="trust")["attacked"][0]["paired"]


def test_successes_pair_by_a_tagged_number_and_not_when_renumbered(guard, attacked, tmp_path):
    rows = (guard(attacked[1]).label != Y).nonzero()[:, 0].tolist()
    successes = attacked[1][rows]
    expected = by_hand(guard, [successes], X, Y[rows])
    tagged = write_files(tmp_path / "tagged", successes, [f"adv_{row}.png" for row in rows])
    assert_has(advjury.evaluate(guard, (X, Y), tagged)["attacked"][0], expected | {"paired": True})
    names = [f"{LABELS[row]}/{place}.png" for place, row in enumerate(range(10, 30))]
    renumbered = write_files(tmp_path / "renumbered", X[10:], names)
    with pytest.warns(DataWarning, match="without pairs"):
        (row,) = advjury.evaluate(guard, (X, Y), renumbered)["attacked"]
    assert (row["images"], row["fooled"]) == (20, int((guard(X).label != Y)[10:].sum()))


def test_predictions_on_attacked_images_never_pass_for_their_labels(guard):
    fooling = rounded(DeepFool(overshoot=0.5)(guard.classifier, X, Y))
    saved = fooling, guard(fooling).label
    with pytest.raises(InputError, match="look like targets or predictions"):
        advjury.evaluate(guard, X, saved)
    assert_has(
        advjury.evaluate(guard, X, saved, labels=Y)["attacked"][0], by_hand(guard, [fooling])
    )
    assert advjury.evaluate(guard, X, (fooling, Y))["labels"].startswith("an attacked set's")


def test_labels_come_from_a_table_or_from_among_other_arrays(guard, attacked, tmp_path):
    names, labels = (
        [f"{row:02}.png" for row in range(30)],
        Y.where(torch.arange(30) > 3, (Y + 1) % 3),
    )
    clean = write_files(tmp_path / "clean", X, names)
    lines = [f"{name},{label}" for name, label in zip(names, labels.tolist(), strict=True)]
    (tmp_path / "truth.csv").write_text("\n".join(["file,label", *reversed(lines)]))
    np.savez(tmp_path / "all.npz", x=PIXELS, y=labels, mine=labels)
    for file in ("truth.csv", "all.npz", "all.npz:mine"):
        (row,) = advjury.evaluate(guard, clean, attacked[1], labels=tmp_path / file)["attacked"]
        assert_has(row, by_hand(guard, attacked[1:], X, labels))
    with pytest.raises(InputError, match="must be an array too"):
        advjury.evaluate(guard, X, attacked[1], labels=tmp_path / "truth.csv")


def test_floats_count_as_a_file_would_hold_them(guard):
    closest = DeepFool(overshoot=1e-4)(guard.classifier, X, Y)
    fooled = [int((guard(x).label != Y).sum()) for x in (rounded(closest), closest)]
    assert fooled[0] < fooled[1]
    for keep in (False, True):
        (row,) = advjury.evaluate(guard, (X, Y), closest, keep_floats=keep)["attacked"]
        assert (row["fooled"], row["rounded"]) == (fooled[keep], not keep)


def test_misclassified_images_take_part_unless_dropped(guard, attacked):
    labels = guard(X).label
    labels[:4] = (labels[:4] + 1) % 3
    kept, dropped = (
        advjury.evaluate(guard, X, attacked[1], labels=labels, keep_misclassified=keep)["attacked"][
            0
        ]
        for keep in (True, False)
    )
    assert_has(kept, by_hand(guard, attacked[1:], X, labels) | {"misclassified": 4})
    assert_has(dropped, by_hand(guard, [attacked[1][4:]], X[4:], labels[4:]))


def test_without_a_success_the_figures_are_null(tmp_path, capsys):
    np.save(file := tmp_path / "same.npy", PIXELS[:3])
    with pytest.warns(DataWarning, match="are the clean ones"):
        assert command("evaluate", GUARD, "--clean", file, "--attacked", file, "--format=json") == 0
    (row,) = json.loads(capsys.readouterr().out)["attacked"]
    assert (row["fooled"], row["caught"], row["auroc"]) == (0, None, None)
    np.save(other := tmp_path / "other.npy", PIXELS[:3, :9])
    assert command("evaluate", GUARD, "--clean", file, "--attacked", other) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and "shape [3, 9, 12]" in err
