"""Corpora, parallel text, dialogues, tagged text, questions and word vectors."""
