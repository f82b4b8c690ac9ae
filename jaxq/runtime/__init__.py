"""Turning `params` and `qstate` into codes, and running the quantized model."""
