import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

import jaxmcmc as jm
from jaxmcmc.models import hmm
from jaxmcmc.models.hmm import likelihood, reading
from jaxmcmc.models.hmm.inputs import read_tokens
from jaxmcmc.testing import within_error
from tests.support import SHARED, needs_shared

pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.ReadingWarning")


def format_conllu(*rows):
    return "".join("\t".join([*row.split(), *"______"]) + "\n" if row else "\n" for row in rows)


SENTENCES = "# text = Café's #\n" + format_conllu(
    "1-2 Café's _ _", "1 Café _ NOUN", "2 's _ PART", "2.1 x _ X", "3 # _ SYM", "", "1 NA _ _"
)
WORDS = [["Café", "'s", "#"], ["NA"]]
RECORDS = ">one, of two\nACGT\nAC\n>two\nNA\n"


@pytest.fixture
def read(write_file):
    return lambda content, name="sequences", **options: hmm.read(write_file(content, name), **options)


def decode_tokens(corpus):
    return [[corpus.symbols[symbol] for symbol in sequence] for sequence in corpus.sequences]


@pytest.mark.parametrize(
    "encode",
    [
        str,
        *(lambda text, ending=ending: text.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", " \n")),
        *(
            lambda text, encoding=encoding: text.encode(encoding)
            for encoding in ("utf-8-sig", "utf-16", "cp1252")
        ),
    ],
)
def test_line_ending_and_encoding_variants(read, encode):
    assert decode_tokens(read(encode("Café  's\t#\nNA\n"))) == decode_tokens(read(encode(SENTENCES))) == WORDS
    assert decode_tokens(read(encode(RECORDS))) == [list("ACGTAC"), list("NA")]
    assert decode_tokens(read(encode("a é\nB\n"), by="characters", lowercase=True)) == [list("a é"), ["b"]]


@pytest.mark.parametrize("delimiter", "\t;, ")
def test_conllu_with_another_separator_and_a_title(read, delimiter):
    corpus = read("2024 treebank\n" + SENTENCES.replace("\t", delimiter).replace("NOUN", "noun"))
    assert (decode_tokens(corpus), list(corpus.tags)) == (WORDS, ["NOUN", "PART", "SYM", ""])
    assert corpus.notes == ("Skipped line 1, above the first sequence.",)


def test_fasta_detection_with_lower_case_titles_and_similar_text(read):
    assert decode_tokens(read("My genes\n" + RECORDS.lower())) == decode_tokens(read(RECORDS))
    assert read("> a quotation\nand the reply\n").format == read(RECORDS, format="text").format == "text"
    with pytest.warns(jm.ReadingWarning, match="Every line is one word"):
        read("ACGT\nGGTA\n")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (" \n", "a.txt", "the file is empty"),
        ("# nothing\n", "a.conllu", "found no tokens"),
        (SENTENCES + "2\tshort\n", "a", "line 9: CoNLL-U has 10 columns"),
        (SENTENCES + format_conllu("3 late _ X"), "a", "line 9: the word's ID must be 1 or 2"),
        (RECORDS + "AC1T\n", "a", "line 6: .* this has '1'"),
        (RECORDS + ">three\n", "a", "line 6: this record has no sequence"),
        ("a b c d e f g h i j k", "a", "the limit is 10 tokens"),
    ],
)
def test_errors_name_the_file_and_line(read, content, name, message, monkeypatch):
    monkeypatch.setattr(reading, "MAX_TOKENS", 10)
    with pytest.raises(ValueError, match=rf"/{name}\b.*{message}"):
        read(content, name)


@needs_shared
def test_real_files():
    path = SHARED / "data/sequences/en_ewt-ud-dev.conllu"
    corpus = hmm.read(path)
    assert (len(corpus.sequences), len(corpus), len(corpus.symbols), len(set(corpus.tags))) == (
        2001,
        25147,
        5494,
        17,
    )
    assert (max(map(len, corpus.sequences)), len(hmm.read(path, lowercase=True).symbols)) == (75, 4813)
    genome = hmm.read(SHARED / "data/sequences/lambda_virus.fa")
    assert (genome.symbols, list(np.bincount(*genome.sequences))) == (
        list("ACGT"),
        [12334, 11362, 12820, 11986],
    )


def test_the_likelihood_is_the_sum_over_paths():
    sequences, simulation = [[0, 2, 1], [2, 2]], hmm.simulate(1, 2, 3, seed=0)

    def exact(symbols):
        paths = np.array(list(itertools.product(range(2), repeat=len(symbols))))
        transitions = np.log(simulation.transition)[paths[:, :-1], paths[:, 1:]].sum(axis=1)
        return logsumexp(
            np.log(simulation.start)[paths[:, 0]]
            + transitions
            + np.log(simulation.emission)[paths, symbols].sum(axis=1)
        )

    matrices = {name: getattr(simulation, name) for name in ("start", "transition", "emission")}
    assert likelihood.compute_log_likelihood(matrices, read_tokens(sequences, 3)) == pytest.approx(
        sum(map(exact, sequences)), rel=1e-5
    )


def test_the_likelihood_of_a_long_sequence_is_precise():
    emission = np.tile([np.exp(-1.1), -np.expm1(-1.1)], (2, 1))
    matrices = {
        "start": np.array([0.5, 0.5]),
        "transition": np.array([[0.9, 0.1], [0.3, 0.7]]),
        "emission": emission,
    }
    assert likelihood.compute_log_likelihood(matrices, read_tokens(np.zeros(10**5, int), 2)) == pytest.approx(
        -110_000, abs=0.1
    )


@pytest.mark.slow
def test_running_moments_agree_with_stored_draws():
    truth = {"transition": [[0.95, 0.05], [0.15, 0.85]], "emission": [[0.8, 0.15, 0.05], [0.05, 0.15, 0.8]]}
    simulation = hmm.simulate([150, 250], 2, 3, seed=0, **truth)
    gold = np.array(["X", "Y"], object)[np.concatenate(simulation.states)]
    tagging = hmm.tag(hmm.Corpus(simulation.observations, list("abc"), gold), 2, seed=0)
    assert tagging.result.converged
    assert tagging.in_mode.all()
    np.testing.assert_allclose(tagging.emission, tagging.result.mean["emission"], rtol=1e-6)

    other = hmm.sample(simulation.observations, 2, seed=1)
    assert within_error(
        tagging.emission,
        other.mean["emission"],
        np.hypot(tagging.result.mcse["emission"], other.mcse["emission"]),
    )
    exact = hmm.state_probabilities(other, simulation.observations, 4000)
    error = np.sqrt((exact * (1 - exact) + 1e-3) * (1 / tagging.result.ess["share"].min() + 1 / 4000))
    assert within_error(tagging.probabilities, exact, error)
    assert not within_error(np.roll(tagging.probabilities, 1, axis=0), exact, error)
    assert tagging.accuracy == np.mean(tagging.states == np.concatenate(simulation.states))


@pytest.mark.slow
def test_tag_reports_one_of_several_equal_modes():
    """Three kinds of line and two states: any two kinds may share a state."""
    rng = np.random.default_rng(0)
    lines = [2 * (line % 3) + rng.integers(2, size=20) for line in range(30)]
    with pytest.warns(jm.SamplingWarning, match="ended in different modes") as caught:
        tagging = hmm.tag(hmm.Corpus(lines, list("abcdef")), 2, num_warmup=200, num_draws=100, seed=0)
    assert [warning.filename for warning in caught] == [__file__]
    diagnostic = tagging.result.diagnostics[0]
    assert (diagnostic.code, diagnostic.value) == ("separate_modes", tagging.in_mode.sum())
    assert 1 < tagging.result.num_chains == tagging.in_mode.sum() < 64
    assert tagging.probabilities.max(axis=1).min() > 0.9  # an average over modes would be uncertain
    assert sorted(np.bincount(tagging.states)) == [200, 400]
