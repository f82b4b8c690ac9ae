"""The passes over a model's graph. `jaxq/model/pipeline.py` runs them in order."""
