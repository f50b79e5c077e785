"""SavedModels for TensorFlow Serving: text in, answer out."""

from kzoo.serving.checking import Drift, ExportError
from kzoo.serving.exporting import Exported, export

__all__ = ["Drift", "ExportError", "Exported", "export"]
