"""The ops on QTensors. Importing this package gives QTensor its operators."""

from jaxq.ops import operators as operators
