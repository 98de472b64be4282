"""`jaxmcmc hmm FILE --model FIT`."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxmcmc as jm
from jaxmcmc.cli.main import main
from jaxmcmc.models import hmm
from tests.models.test_hmm_tagging import format_conllu
from tests.models.test_hmm_vocabulary import smooth_reference
from tests.support import walk

TAGS = dict.fromkeys(["The", "A", "Some", "No"], "DET") | dict.fromkeys(
    ["cat", "dog", "ant", "bee", "elk", "fox"], "NOUN"
)
NEW_TEXT = "THE dog a Ferret\nzebra cat\nelk\n"


def format_sentences(sentences):
    rows = (
        f"{n} {word} _ {TAGS.get(word, 'NOUN')}" for words in sentences for n, word in enumerate(words, 1)
    )
    return format_conllu(*rows)


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """Ten symbols, so that the stored draws lack some."""
    directory, rng = tmp_path_factory.mktemp("fit"), np.random.default_rng(0)
    sentences = [[rng.choice([*TAGS][part]) for part in [slice(4), slice(4, 10)] * 3] for _ in range(30)]
    (directory / "train.conllu").write_text(format_sentences(sentences))
    corpus = hmm.read(directory / "train.conllu", lowercase=True)
    tagging = hmm.tag(corpus, 2, num_chains=8, num_warmup=100, num_draws=100, seed=0)
    tagging.result.save(directory / "posterior.nc")
    return directory, tagging


@pytest.fixture
def apply_fit(fit, tmp_path, capsys):
    def run_command(content, name, *options, model=fit[0]):
        (tmp_path / name).write_text(content)
        main(["hmm", str(tmp_path / name), "--model", str(model), *map(str, options)])
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in options else out

    return run_command


def test_new_text_gets_the_probabilities_of_an_independent_forward_backward_pass(fit, apply_fit):
    actual, tagging = apply_fit(NEW_TEXT, "new.txt", "--json"), fit[1]
    matrices = tagging.start, tagging.transition, tagging.emission
    expected = smooth_reference(*matrices, tagging.corpus.symbols, NEW_TEXT.lower())
    np.testing.assert_allclose(actual["probabilities"], expected, atol=1e-12)
    assert actual["tokens"]["token"] == NEW_TEXT.lower().split()
    assert actual["tokens"]["tag"][:6] == ["DET", "NOUN"] * 3
    assert (actual["read"]["unseen"], actual["accuracy"], actual["converged"]) == (2, None, True)


def test_held_out_accuracy_uses_the_tags_of_the_fit(apply_fit):
    content = format_sentences([["The", "yak", "A", "dog"]])
    assert apply_fit(content, "new.conllu", "--json")["accuracy"] == 1
    assert apply_fit(content.replace("DET", "PRON"), "new.conllu", "--json")["accuracy"] == 0.5


@pytest.mark.slow
def test_a_fit_of_the_command_tags_a_file_and_keeps_its_sections(apply_fit, tmp_path):
    (tmp_path / "train.fa").write_text(">one\n" + "ACGT" * 50)
    main(
        ["hmm", str(tmp_path / "train.fa"), "--states", "2", "--draws", "20", "--out", str(tmp_path / "fit")]
    )
    loaded = jm.load(tmp_path / "fit/posterior.nc")
    titles = [section.title for section in loaded.sections(loaded)]
    assert titles == ["Sequences", "States", "Transitions", "Tokens"]
    out = apply_fit(">two\nacgNt\n", "new.fa", "--out", tmp_path / "tagged", model=tmp_path / "fit")
    assert "1 of 5 tokens are not in the vocabulary" in out
    assert "".join(pd.read_csv(tmp_path / "tagged/states.csv")["token"]) == "ACGNT"
    for content, options in ("A cat", []), (">two\nACGT\n", ["--out", tmp_path / "fit"]):
        with pytest.raises(SystemExit, match="2"):
            apply_fit(content, "new", *options, model=tmp_path / "fit")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (">one\nACGT\n", [], "new is FASTA, but"),
        ("kein Wort bekannt", [], "none of its 3 tokens is in the vocabulary"),
        ("the cat", ["--by", "characters"], "--by differs from how"),
    ],
)
def test_a_file_of_another_kind_is_refused(content, options, message, apply_fit, capsys):
    with pytest.raises(SystemExit, match="2"):
        apply_fit(content, "new", *options)
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_fit_of_another_kind_is_refused(apply_fit, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        apply_fit(NEW_TEXT, "new.txt", model=walk().save(tmp_path / "walk.nc"))
    assert "walk.nc holds a fit of another kind" in capsys.readouterr().err
