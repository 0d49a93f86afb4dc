"""The searches of speech recognition, against going through every alignment in NumPy."""

import itertools
from collections import defaultdict

import numpy as np
import pytest

import dimc
import dimc.frontend as rf
from tests.support.reference import softmax
from tests.support.suite import Suite, batch, floats, ints, poisoned, random_rows, time

pytestmark = pytest.mark.thorough_if_compiled

feat = rf.Dim(4, name="feat")
words = rf.Dim(2, name="words")
vocab = rf.Dim(3, name="vocab")
BLANK = 1  # So the labels are 0 and 2, which a model without the blank calls 0 and 1.
SCALE = 0.7
WIDE = rf.Dim(48, name="beam")
NARROW = rf.Dim(3, name="beam")
model = rf.Module()
model.embedding = rf.Embedding(vocab, feat)
model.to_words = rf.Linear(feat, words, with_bias=False)
model.to_vocab = rf.Linear(feat, vocab, with_bias=False)
model.other = rf.Linear(feat, vocab, with_bias=False)
suite = Suite(model)
W = {name.partition(".")[0]: 2 * each.astype(float) for name, each in suite.weights.items()}
suite.weights = {name: 2 * each for name, each in suite.weights.items()}
FRAMES = random_rows([4, 0, 2, 1], 4)


def remember(token, state):
    """Its result depends on all tokens so far, through a cache that grows."""
    x = rf.gather(model.embedding.weight, indices=token, axis=vocab)
    history, dim = rf.cum_concat_step(x, prev_accum=state[0], axis=state[1])
    return rf.tanh(x + rf.dot_attention(x, history, history, key_dim=feat, axis=dim)), (history, dim)


def remembered(tokens):
    x = W["embedding"][[0, *tokens]]
    return np.tanh(x[-1] + softmax(x @ x[-1] / 2) @ x)


def nothing():
    dim = rf.Dim(0, name="history")
    return rf.zeros([batch, dim, feat]), dim


def scoring(layer):
    def step(token, state):
        hidden, state = remember(token, state)
        return layer(hidden), state

    return step


def log_softmax(logits):
    return np.log(softmax(logits))


def found(labels, scores, _):
    return {"labels": labels, "scores": scores}


def ctc(x, beam, **options):
    log_probs = rf.log_softmax(model.to_vocab(x), axis=vocab)
    options |= {"in_spatial_dim": time, "vocab_dim": vocab, "blank_index": BLANK, "beam": beam}
    return found(*rf.search.ctc_prefix_beam_search(log_probs, **options))


def language_model():
    first = rf.zeros([batch], sparse_dim=words)
    return {
        "lm_step": scoring(model.to_words),
        "lm_first": first,
        "lm_state": nothing(),
        "lm_scale": SCALE,
        "lm_end": 1,
    }


@suite.export
def ctc_wide(x=floats(batch, time, feat)):
    return ctc(x, WIDE)


@suite.export
def ctc_with_lm(x=floats(batch, time, feat)):
    return ctc(x, WIDE, **language_model())


@suite.export
def ctc_narrow(x=floats(batch, time, feat)):
    return ctc(x, NARROW)


def transducer():
    options = {"in_spatial_dim": time, "vocab_dim": vocab, "blank_index": BLANK, "state": nothing()}
    options["join"] = lambda frame, prediction: model.to_vocab(rf.tanh(frame + prediction))
    return options | {"predict": remember, "first": rf.zeros([batch], sparse_dim=vocab)}


@suite.export
def rnnt(x=floats(batch, time, feat)):
    return found(*rf.search.transducer_beam_search(x, **transducer(), beam=WIDE, max_labels=3))


@suite.export
def monotonic(x=floats(batch, time, feat)):
    return found(*rf.search.transducer_beam_search(x, **transducer(), beam=WIDE, monotonic=True))


@suite.export
def rnnt_greedy(x=floats(batch, time, feat)):
    return rf.search.transducer_greedy(x, **transducer(), max_labels=time.get_size_tensor() * 2)[0]


@suite.export
def fused(first=ints(batch, sparse_dim=vocab)):
    options = {"lm_step": scoring(model.other), "lm_state": nothing(), "lm_scale": SCALE, "end": 2, "max_steps": 4}
    return found(*rf.search.shallow_fusion(scoring(model.to_vocab), first=first, state=nothing(), beam=WIDE, **options))


def hypotheses(result, row):
    """Of those that fill a place in the beam, in its order."""
    parts = (result["labels"][row], result.lengths("labels")[row], result["scores"][row])
    return [(tuple(labels[:length]), score) for labels, length, score in zip(*parts, strict=True) if score > -np.inf]


def assert_found(result, expected):
    for row, scores in enumerate(expected):
        ranked = sorted(scores.items(), key=lambda item: -item[1])
        got = hypotheses(result, row)
        assert [labels for labels, _ in got] == [labels for labels, _ in ranked]
        np.testing.assert_allclose([score for _, score in got], [score for _, score in ranked], atol=2e-5)


def run(backend, name, rows=FRAMES):
    return suite.on(backend)[name](x=poisoned(rows), time=[*map(len, rows)])


def summed(pairs):
    scores = defaultdict(lambda: -np.inf)
    for labels, score in pairs:
        scores[labels] = np.logaddexp(scores[labels], score)
    return scores


def every_ctc_sequence(frames):
    log_probs = [log_softmax(each @ W["to_vocab"]) for each in frames]
    return summed(
        (
            tuple(label for label, _ in itertools.groupby(path) if label != BLANK),
            sum(each[label] for each, label in zip(log_probs, path, strict=True)),
        )
        for path in itertools.product(range(3), repeat=len(frames))
    )


def test_ctc(backend):
    assert_found(run(backend, "ctc_wide"), map(every_ctc_sequence, FRAMES))


def test_ctc_with_a_language_model(backend):
    def lm_score(labels):
        tokens = [*(label // 2 for label in labels), 1]
        return sum(log_softmax(remembered(tokens[:at]) @ W["to_words"])[token] for at, token in enumerate(tokens))

    expected = [{y: score + SCALE * lm_score(y) for y, score in every_ctc_sequence(row).items()} for row in FRAMES]
    assert_found(run(backend, "ctc_with_lm"), expected)


def pruned_ctc_sequences(frames, width):
    """Each prefix has the scores of its alignments that end in a blank, and of the others."""
    beam = {(): (0, -np.inf)}
    for frame in (log_softmax(each @ W["to_vocab"]) for each in frames):
        ends = []
        for prefix, (after_blank, after_label) in beam.items():
            total = np.logaddexp(after_blank, after_label)
            ends.append(((prefix, 0), total + frame[BLANK]))
            ends += [((prefix, 1), after_label + frame[last]) for last in prefix[-1:]]
            for label in (0, 2):
                ends.append((((*prefix, label), 1), (after_blank if prefix[-1:] == (label,) else total) + frame[label]))
        scores = summed(ends)
        beam = {prefix: (scores[prefix, 0], scores[prefix, 1]) for prefix, _ in [*scores]}
        beam = dict(sorted(beam.items(), key=lambda item: -np.logaddexp(*item[1]))[:width])
    return {prefix: np.logaddexp(*both) for prefix, both in beam.items()}


def test_a_narrow_beam_recombines_a_prefix_that_it_had_dropped(backend):
    rows = [0.3 * each for each in random_rows([30, 25, 9, 30, 30, 30], 4)]
    assert_found(run(backend, "ctc_narrow", rows), [pruned_ctc_sequences(row, 3) for row in rows])


def joined(frame, labels):
    return log_softmax(np.tanh(frame + remembered(labels)) @ W["to_vocab"])


def alignments(frames, frames_per_label, most, labels=(), score=0):
    if not len(frames):
        yield labels, score
        return
    log_probs = joined(frames[0], labels)
    yield from alignments(frames[1:], frames_per_label, most, labels, score + log_probs[BLANK])
    for label in (0, 2) if len(labels) < most else ():
        yield from alignments(
            frames[frames_per_label:], frames_per_label, most, (*labels, label), score + log_probs[label]
        )


@pytest.mark.parametrize(("name", "frames_per_label", "most"), [("rnnt", 0, 3), ("monotonic", 1, 4)])
def test_transducers(backend, name, frames_per_label, most):
    assert_found(run(backend, name), [summed(alignments(row, frames_per_label, most)) for row in FRAMES])


def test_a_greedy_transducer(backend):
    def greedy(frames):
        labels = []
        for frame in frames:
            while len(labels) < 2 * len(frames) and (label := joined(frame, labels).argmax()) != BLANK:
                labels.append(label)
        return labels

    rows = random_rows([9, 0, 5, 12], 4, seed=3)
    expected = [*map(greedy, rows)]
    assert [each.tolist() for each in run(backend, "rnnt_greedy", rows).rows("output")] == expected
    assert {*itertools.chain(*expected)} == {0, 2}


def test_shallow_fusion(backend):
    def score(tokens):
        hidden = [remembered(tokens[:at]) for at in range(len(tokens))]
        steps = [log_softmax(each @ W["to_vocab"]) + SCALE * log_softmax(each @ W["other"]) for each in hidden]
        return sum(each[token] for each, token in zip(steps, tokens, strict=True))

    sequences = [each for length in range(5) for each in itertools.product(range(2), repeat=length)]
    assert_found(suite.on(backend).fused(first=[0]), [{each: score((*each, 2)[:4]) for each in sequences}])


@pytest.mark.thorough
def test_the_searches_keep_rows_apart():
    assert [name for name in suite.on("cpu") if suite.on("cpu")[name]._signature.rows is None] == []


@pytest.mark.fast
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": batch}, "static dim"),
        ({"lm_step": remember}, "both lm_step= and lm_first="),
        ({"lm_step": remember, "lm_first": rf.zeros([], sparse_dim=feat)}, "neither with its blank nor without"),
    ],
)
def test_bad_options(options, message):
    export = dimc.export({"x": floats(batch, time, feat)}, model=model)(lambda x: ctc(x, **{"beam": WIDE} | options))
    with pytest.raises(dimc.DimcError, match=message):
        dimc.interpret(export, weights=suite.weights)(x=FRAMES)
