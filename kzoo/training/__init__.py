"""The train step, optimizers, schedules and callbacks."""

from kzoo.training.optimizers import AdamW, BertAdam, Lamb, Muon, RAdam
from kzoo.training.schedules import Schedule
from kzoo.training.trainable import Trainable

__all__ = ["AdamW", "BertAdam", "Lamb", "Muon", "RAdam", "Schedule", "Trainable"]
