"""Choosing quantization ranges from data."""
