"""`classifier` and `data` as one word, on top of an experiment that has these sections already."""

import json

import pytest

from advjury.errors import InputError
from advjury.experiment.config.layers import changed, overlaid, read_experiment
from advjury.experiment.config.read import read_config

PUBLISHED = "timm/resnet18.a1_in1k"
OF_THE_RUN = {"precision": "float32", "epochs": 3}
NETWORK = {"model": "nets.py:Net", "init_args": {"classes": 5}}
MINE = NETWORK | {"checkpoint": "best.ckpt", "mean": [0.5], "std": [0.2]} | OF_THE_RUN


@pytest.fixture(params=["--set", "--overlay", "base", "python"])
def with_word(request, tmp_path):
    """A function that returns a section after one word was laid on it, in each possible way."""

    def apply(key, section, word):
        mine, top = tmp_path / "mine.yaml", tmp_path / "top.yaml"
        mine.write_text(json.dumps({key: section}))
        top.write_text(f"{key}: {word}\n" + "base: mine.yaml\n" * (request.param == "base"))
        ways = {
            "--set": lambda: read_experiment(str(mine), (), [f"{key}={word}"]),
            "--overlay": lambda: read_experiment(str(mine), [str(top)]),
            "base": lambda: read_experiment(str(top)),
            "python": lambda: overlaid({key: section}, {key: word}),
        }
        return ways[request.param]()[key]

    return apply


@pytest.mark.parametrize(
    ("section", "word", "expected"),
    [
        (MINE, PUBLISHED, {"architecture": PUBLISHED} | OF_THE_RUN),
        ({"checkpoint": "best.ckpt"}, PUBLISHED, {"architecture": PUBLISHED}),
        (MINE, "net.pt2", {"model": "net.pt2"} | OF_THE_RUN),
        (MINE, "new.ckpt", MINE | {"checkpoint": "new.ckpt"}),
        (NETWORK | OF_THE_RUN, "resnet20", {"architecture": "resnet20"} | OF_THE_RUN),
        (PUBLISHED, "nets.py:Net", {"model": "nets.py:Net"}),
    ],
)
def test_a_word_replaces_the_classifier_or_its_weights(with_word, section, word, expected):
    assert with_word("classifier", section, word) == expected


@pytest.mark.parametrize("word", ["resnet20", "nets.py:Other"])
def test_a_network_without_weights_does_not_get_the_earlier_ones(with_word, word):
    with pytest.raises(InputError, match=f"--set classifier={word} classifier.checkpoint="):
        with_word("classifier", MINE, word)


def test_a_source_keeps_the_image_size_but_does_not_get_the_earlier_training_images(with_word):
    assert with_word("data", {"source": "a/", "size": 64}, "b/") == {"source": "b/", "size": 64}
    with pytest.raises(InputError, match=r"--set data=b/ data\.train_source="):
        with_word("data", {"source": "a/", "train_source": "train/"}, "b/")


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        ([f"={PUBLISHED}", ".mean=[0]"], {"architecture": PUBLISHED, "mean": [0]}),
        ([f"={PUBLISHED}", "=new.ckpt"], {"architecture": PUBLISHED, "checkpoint": "new.ckpt"}),
        (["=resnet20", ".checkpoint=null"], {"architecture": "resnet20", "checkpoint": None}),
    ],
)
def test_what_is_set_beside_the_word_stays(assignments, expected, order):
    settings = {"classifier": NETWORK | {"checkpoint": "best.ckpt"}}
    given = [f"classifier{text}" for text in order(assignments)]
    assert changed(settings, (), given) == {"classifier": expected}


def test_a_word_for_another_network_is_refused():
    with pytest.raises(InputError, match=r"witness\.checkpoint"):
        read_config("one", {"suites": False, "witness": "robust.ckpt"})
