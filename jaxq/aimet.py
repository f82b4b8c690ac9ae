"""AIMET's `.encodings` files: the grids of a model's tensors, by name."""

from jaxq.formats.aimet_encoding import Encoding
from jaxq.formats.aimet_reader import load
from jaxq.formats.aimet_writer import save

__all__ = ["Encoding", "load", "save"]
