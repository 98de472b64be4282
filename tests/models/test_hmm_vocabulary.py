"""Applying a fit to another file, and input that is compressed, misencoded or not categorical."""

import bz2
import dataclasses
import gzip
import io
import lzma
import pickle
import zipfile
from compression import zstd
from functools import cache

import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.models import hmm
from tests.models.test_hmm_tagging import SENTENCES, WORDS, decode_tokens
from tests.support import SHARED, assert_same, needs_shared

pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.ReadingWarning")

SYMBOLS = ["a", "cat", "dog", "the"]
TRAINING = hmm.Corpus([np.array([3, 1, 0, 2]), np.array([0, 1, 3, 2])] * 10, SYMBOLS)
NEW_TEXT = "the dog the ant\nthe cat\n"


@pytest.fixture
def read(write_file):
    return lambda content, name="sequences", **options: hmm.read(write_file(content, name), **options)


@cache
def fit_training_corpus():
    return hmm.sample(TRAINING.sequences, 2, num_chains=2, num_warmup=50, num_draws=2, seed=0)


def smooth_reference(start, transition, emission, symbols, text):
    """Forward-backward in NumPy. A word outside `symbols` has likelihood 1."""
    rows = []
    for words in map(str.split, text.splitlines()):
        likelihoods = [emission[:, symbols.index(word)] if word in symbols else 1.0 for word in words]
        forward, backward = [start * likelihoods[0]], [np.ones(len(start))]
        for later, earlier in zip(likelihoods[1:], likelihoods[:0:-1], strict=True):
            forward.append(forward[-1] @ transition * later)
            backward.insert(0, transition @ (earlier * backward[0]))
        rows += list(np.multiply(forward, backward))
    return np.array(rows) / np.sum(rows, axis=1, keepdims=True)


def test_a_result_as_init_gives_its_last_states():
    result, options = fit_training_corpus(), {"num_warmup": 0, "num_draws": 2, "seed": 0}
    starts = jm.PerChain(result.last_positions["states"])
    actual, expected = (hmm.sample(TRAINING, 2, init=init, **options).draws for init in (result, starts))
    assert_same(actual, expected)
    with pytest.raises(ValueError, match="init must give each chain a state for each of the 4 tokens"):
        hmm.sample(TRAINING.sequences[0], 2, init=result)
    with pytest.raises(ValueError, match="init is a result without last states"):
        hmm.sample(TRAINING, 2, init=dataclasses.replace(result, last_positions=None))


def test_read_encodes_with_given_symbols_and_counts_unseen_tokens(read):
    with pytest.warns(jm.ReadingWarning, match="1 of 6 tokens are not in the vocabulary"):
        corpus = read(NEW_TEXT, symbols=SYMBOLS[::-1])
    assert [sequence.tolist() for sequence in corpus.sequences] == [[0, 1, 0, 4], [0, 2]]
    assert (corpus.symbols, corpus.unseen_count) == (SYMBOLS[::-1], 1)
    for fit in hmm.sample, hmm.tag:
        with pytest.raises(ValueError, match="1 tokens are not in the vocabulary"):
            fit(corpus, 2)
    for symbols in [], ["a", "a"], [0, 1], 3:
        with pytest.raises(ValueError, match="symbols must be a list of distinct strings"):
            read(NEW_TEXT, symbols=symbols)


@pytest.mark.parametrize("symbols", [None, SYMBOLS, ["the", "zebra", "dog", "cat"]])
def test_state_probabilities_use_the_vocabulary_of_the_fit(read, symbols):
    result, corpus = fit_training_corpus(), read(NEW_TEXT, symbols=symbols)
    draws = [result.draws[name] for name in ("start", "transition", "emission")]
    expected = np.mean(
        [smooth_reference(*(leaf[i] for leaf in draws), SYMBOLS, NEW_TEXT) for i in np.ndindex(2, 2)], axis=0
    )
    for observations in corpus, corpus.sequences, pickle.loads(pickle.dumps(corpus.sequences, protocol=5)):
        np.testing.assert_allclose(hmm.state_probabilities(result, observations), expected, atol=1e-5)
    for observations in corpus.sequences[0], np.concatenate(corpus.sequences)[:4]:
        np.testing.assert_allclose(hmm.state_probabilities(result, observations), expected[:4], atol=1e-5)


def test_state_probabilities_warn_about_unseen_tokens(read):
    with pytest.warns(jm.ReadingWarning, match="1 of 6 tokens"):
        hmm.state_probabilities(fit_training_corpus(), read(NEW_TEXT))


def test_vocabularies_that_cannot_be_matched_are_rejected(read):
    with pytest.raises(ValueError, match="different vocabularies"):
        hmm.sample(TRAINING.sequences + read(NEW_TEXT).sequences, 2)
    plain = [sequence.tolist() for sequence in TRAINING.sequences]
    result = hmm.sample(plain, 2, num_chains=2, num_warmup=50, num_draws=2, seed=0)
    with pytest.raises(ValueError, match="read with 2 symbols, but result was fitted to plain integers"):
        hmm.state_probabilities(result, read("the dog"))


@pytest.mark.slow
def test_a_tagging_applies_to_a_new_file(read):
    tagging = hmm.tag(read("the cat a dog b c d e f g\n" * 9), 2, num_chains=2, num_warmup=20, num_draws=20)
    matrices = tagging.start, tagging.transition, tagging.emission
    expected = smooth_reference(*matrices, tagging.corpus.symbols, NEW_TEXT)
    np.testing.assert_allclose(hmm.state_probabilities(tagging, read(NEW_TEXT)), expected, atol=1e-5)
    np.testing.assert_allclose(hmm.state_probabilities(tagging.result, read(NEW_TEXT)), expected, atol=1e-5)
    with pytest.raises(ValueError, match="only 8 symbols"):
        hmm.state_probabilities(dataclasses.replace(tagging.result, model_data={}), read(NEW_TEXT))


@pytest.mark.parametrize(
    ("row_format", "separator"),
    [("{:.6f}", "\n"), ("{:.1f}", " "), ("{:e}", ","), ("2024-01-01,{:.3f}", "\n"), ("2024-01-01 {}", "\n")],
)
def test_real_numbers_are_rejected(read, row_format, separator):
    lines = [
        separator.join(map(row_format.format, row)) for row in np.random.default_rng(0).normal(size=(60, 10))
    ]
    with pytest.raises(ValueError, match=r"real numbers.* takes discrete symbols"):
        read("value\n" + "\n".join(lines))
    assert read("\n".join(lines), format="text").format == "text"


def test_integers_and_a_few_decimal_levels_are_symbols(read):
    assert len(read(" ".join(map(str, range(600)))).symbols) == 600
    assert read("0.5 1.0 1.5 1.0\n" * 5).symbols == ["0.5", "1.0", "1.5"]


def compress_zip(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data/file", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress, compress_zip]
)
def test_compressed_files_are_read_up_to_the_size_limit(read, compress):
    content = compress(SENTENCES.encode())
    assert decode_tokens(read(content)) == WORDS
    assert read(compress(b"ACGT\n"), "no_header.fa.gz").format == "fasta"
    with pytest.raises(ValueError, match=r"cannot be decompressed|not a text file"):
        read(content[:-30])


def test_the_size_limit_applies_to_decompressed_bytes(read):
    with pytest.raises(ValueError, match="the limit is 100 MB, and this file is larger when decompressed"):
        read(gzip.compress(b"a " * 10**6) * 51)


@needs_shared
def test_gzipped_fasta_sample():
    corpus = hmm.read(SHARED / "data/small/records.fa.gz")
    assert (len(corpus.sequences), len(corpus), len(corpus.symbols)) == (3, 25, 7)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("これ は 猫 です", "shift_jis"),
        ("浦和 鹿島", "shift_jis"),
        ("ガンバ", "shift_jis"),
        ("Спартак Зенит", "cp1251"),
        ("北京 上海", "gbk"),
    ],
)
def test_other_scripts_need_an_encoding(read, text, encoding):
    content = f"one two\n{text}\n".encode(encoding)
    with pytest.raises(ValueError, match=r"line 2: .* --encoding"):
        read(content)
    with pytest.raises(ValueError, match=r"line 2: .* utf-8, the value of --encoding"):
        read(content, encoding="utf-8")
    assert decode_tokens(read(content, encoding=encoding))[1] == text.split()


def test_western_text_needs_no_encoding_unless_it_is_mixed(read):
    text = "„Größe“ ação l\u2019été… «\xa0déjà\xa0» Þórður ———— 5‰"
    assert decode_tokens(read(text.encode("cp1252"))) == [text.split()]
    with pytest.raises(ValueError, match=r"line 1: .* --encoding"):
        read("São Paulo\r\n".encode() + "São Paulo\r\n".encode("cp1252"))
