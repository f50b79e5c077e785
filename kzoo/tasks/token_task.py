"""How tasks that predict tokens are trained, unless the user says otherwise."""

from typing import Any, ClassVar

import keras

from kzoo.choices import OPTIMIZER_CHOICES
from kzoo.tasks.task import Task
from kzoo.training import Schedule
from kzoo.training.optimizers import make_optimizer

_CONTINUING, _PUBLISHED = 0.2, 0.5


class TokenTask(Task):
    """Muon, at the backbone's own rate from scratch, and gently for a backbone that has learned something.

    A published one goes on with AdamW, which it was most likely trained with: 5e-5 for BERT-base.
    """

    _muon_settings: ClassVar[dict[str, float]] = {"momentum": 0.9, "adam_rate_ratio": 2.0}

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        history = super().fit(x, y, *args, **kwargs)
        self.backbone.pretrained = True
        return history

    def default_optimizer(self, name: str | None = None) -> keras.optimizers.Optimizer:
        is_published = self.backbone.config.published
        name = name or ("adamw" if is_published else "muon")
        factor = _PUBLISHED if is_published else _CONTINUING if self.backbone.pretrained else 1
        rate = self.backbone.pretraining_rate() * OPTIMIZER_CHOICES[name].pretraining_factor * factor
        return make_optimizer(name, rate, **(self._muon_settings if name == "muon" else {}))

    def default_schedule(self) -> Schedule:
        return Schedule("warmup_flat_decay", warmup=0.03, decay=0.6)
