"""LEAF's Shakespeare, Sent140 and Reddit, in the layouts that its scripts write."""

import json

import numpy as np

import fedrobust as fr
from fedrobust.data.text import WORD_TOKENS, decode, hash_words


def load(folder, **users):
    examples = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    sizes = [len(y) for _, y in users.values()]
    path = folder / "all_data.json"
    path.write_text(json.dumps({"users": list(users), "num_samples": sizes, "user_data": examples}))
    return fr.load(path)


def tweet(text, number=1, author="al"):
    return [str(number), f"Mon Apr 0{number} 22:19:45 PDT 2009", "NO_QUERY", author, text, "test"]


def test_shakespeare_has_80_characters_and_the_next_as_its_class(tmp_path):
    text = "Now is the winter of our discontent " * 3
    x, y = [text[at : at + 80] for at in range(5)], list(text[80:85])
    data = load(tmp_path, KING=(x[:3], y[:3]), MUTE=([], []), QUEEN=(x[3:], y[3:]))
    assert (data.task, data.sizes.tolist(), data.vocabulary) == ("classification", [3, 2], 97)
    assert (list(map(decode, data.features)), list(decode(data.labels))) == (x, y)


def test_only_a_tweets_words_are_inputs_whoever_else_is_in_the_file(tmp_path):
    first = tweet("@bo I can't &amp; won't http://a.b/c")
    twin = tweet("@Cy_2 i CAN'T & won't www.d.e", 2, "di")[:5]
    data = load(tmp_path, al=([first], [0]), di=([twin, tweet("so " * 99), tweet("")], [1, 1, 0]))
    words = hash_words(["@", "i", "can't", "&", "won't", "http"])
    rows = [[0] * 26 + words] * 2 + [hash_words(["so"]) * 32, [0] * 32]
    assert (data.features.tolist(), data.labels.tolist()) == (rows, [0, 1, 1, 0])
    assert load(tmp_path, al=([first], [0])).features.tolist() == rows[:1]


def test_words_spread_over_every_token_but_padding():
    assert set(hash_words(map(str, range(200_000)))) == set(range(1, WORD_TOKENS))


def test_reddit_has_a_target_for_each_word(tmp_path):
    x = [["<BOS>", "a", "b"], ["c", "<PAD>", "<PAD>"]]
    y = {"target_tokens": [["a", "b", "c"], ["<EOS>", "<PAD>", "<PAD>"]], "score": 3}
    data = load(tmp_path, u=([x, x], [y, y]))
    start, a, b, c, end = hash_words(["<BOS>", "a", "b", "c", "<EOS>"])
    assert data.task == "sequence"
    assert np.array_equal(data.features, [[start, a, b], [c, 0, 0]] * 2)
    assert np.array_equal(data.labels, [[a, b, c], [end, -100, -100]] * 2)
