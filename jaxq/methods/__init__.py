"""A file or folder for each algorithm. Importing a transform's file registers it."""

from jaxq.methods import smoothing  # noqa: F401
