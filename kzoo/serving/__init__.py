"""SavedModels for TensorFlow Serving: text in, answer out."""

from kzoo.serving.checking import Drift, ExportError
from kzoo.serving.exported import Exported
from kzoo.serving.exporting import export

__all__ = ["Drift", "ExportError", "Exported", "export"]
