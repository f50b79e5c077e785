import string

import pytest

from kzoo.tokenizers import WordPiece


@pytest.fixture(scope="session")
def vocabulary():
    """The special tokens are neither first nor in their usual order, as in published vocabularies."""
    letters = [*string.ascii_lowercase, *("##" + letter for letter in string.ascii_lowercase)]
    return [*letters, "[MASK]", "[SEP]", "[PAD]", "[CLS]", "[UNK]", *string.punctuation, "the", "cat", "play", "##ing"]


@pytest.fixture
def tokenizer(vocabulary):
    return WordPiece(vocabulary)
