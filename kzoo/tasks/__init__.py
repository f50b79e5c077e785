"""What users fit: a backbone, a head, a loss and a tokenizer."""

from kzoo.tasks.classifier import Classifier
from kzoo.tasks.masked_lm import MaskedLM
from kzoo.tasks.task import Task

__all__ = ["Classifier", "MaskedLM", "Task"]
