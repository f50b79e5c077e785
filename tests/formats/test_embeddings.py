import numpy as np
import pytest

import kzoo
from kzoo.io import read_vectors
from tests import toys

GLOVE = "the 1 2 3\nCat 4 5 6\n. . . 0 0 1\nThe 7 8 9\n7 1e-1 -2 .5\n"


def model_of(words, width=3):
    tokenizer = kzoo.tokenizers.Words(words)
    backbone = toys.backbone("bilstm-attention", embedding_width=width, vocab_size=tokenizer.vocab_size)
    return kzoo.tasks.Classifier(backbone, tokenizer, ["a", "b"])


def rows(model):
    return model.backbone.token_embedding.embeddings.numpy()[5:]


@pytest.mark.parametrize("text", [GLOVE, "\ufeff5 3\r\n" + GLOVE.replace("\n", " \r\n"), GLOVE.replace(" ", "\t")])
def test_glove_and_word2vec_text(text, tmp_path):
    (tmp_path / "v.txt").write_bytes(text.encode())
    model = model_of(["The", "the", "cat", "7", "dog"])
    assert kzoo.start_embeddings(model, tmp_path / "v.txt") == 4
    np.testing.assert_allclose(rows(model)[:4], [[7, 8, 9], [1, 2, 3], [4, 5, 6], [0.1, -2, 0.5]])
    assert 1 < np.linalg.norm(rows(model)[4]) < 30  # random, and about as large


def test_wider_vectors_keep_their_distances_if_they_fit(tmp_path):
    (tmp_path / "v.txt").write_text("a 1 2 3 4\nb 0 0 1 1\nc 5 -1 0 2\n")
    kzoo.start_embeddings(model := model_of(list("abc"), width=2), tmp_path / "v.txt")
    np.testing.assert_allclose(np.sum((rows(model) - np.roll(rows(model), 1, 0)) ** 2, axis=1), [38, 18, 28], rtol=1e-4)


def test_from_a_model_a_word_is_the_mean_of_its_pieces(tokenizer, tmp_path):
    kzoo.save(other := kzoo.tasks.MaskedLM(toys.backbone(), tokenizer), tmp_path)
    model = model_of(["cat", "playing", "zebra"], width=16)
    assert kzoo.start_embeddings(model, tmp_path) == 2
    table, id_of = other.backbone.token_embedding.embeddings.numpy(), tokenizer.token_to_id
    np.testing.assert_allclose(
        rows(model)[:2], [table[id_of("cat")], (table[id_of("play")] + table[id_of("##ing")]) / 2]
    )


def test_bad_lines_are_reported_and_bad_files_refused(tmp_path, caplog):
    path = tmp_path / "v.txt"
    path.write_text("a 1 2\nb 1\nc nan 2\nd 3 4\n")
    assert [word for word, _ in read_vectors(path)] == ["a", "d"] and "Skipped 2 rows" in caplog.text
    for text, message in (("just some words\n", "line 1: this is not a word and its numbers"), ("z 1 2\n", "none of")):
        path.write_text(text)
        with pytest.raises(kzoo.InputError, match=message):
            kzoo.start_embeddings(model_of(["a"]), path)
    with pytest.raises(kzoo.InputError, match="vectors/glove"):
        kzoo.start_embeddings(model_of(["a"]), "vectors/glove.txt")
