"""The formats of export. Each has a module here, with one `Format`."""

from sparkml.exporting.formats.format import Format
from sparkml.exporting.formats.litert import LiteRT
from sparkml.exporting.formats.onnx import Onnx
from sparkml.exporting.formats.savedmodel import SavedModel
from sparkml.exporting.record import FormatName

__all__ = ["FORMATS", "Format"]

FORMATS: dict[FormatName, type[Format]] = {"savedmodel": SavedModel, "litert": LiteRT, "onnx": Onnx}
