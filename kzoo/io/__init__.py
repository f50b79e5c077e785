"""Readers for users' files. docs/inputs.md describes the forms they take."""

from kzoo.io.conll import Tagged, read_tagged
from kzoo.io.corpus import Corpus
from kzoo.io.examples import Examples, read_examples
from kzoo.io.inputs import InputRow, read_inputs
from kzoo.io.labelled_pictures import read_captions, read_labelled_pictures
from kzoo.io.options import ReadOptions
from kzoo.io.parallel import ParallelText
from kzoo.io.parses import Parse, read_parses
from kzoo.io.pictures import Picture
from kzoo.io.sources import Source
from kzoo.io.squad import Questions, read_questions
from kzoo.io.vectors import read_vectors

__all__ = [
    "Corpus",
    "Examples",
    "InputRow",
    "ParallelText",
    "Parse",
    "Picture",
    "Questions",
    "ReadOptions",
    "Source",
    "Tagged",
    "read_captions",
    "read_examples",
    "read_inputs",
    "read_labelled_pictures",
    "read_parses",
    "read_questions",
    "read_tagged",
    "read_vectors",
]
