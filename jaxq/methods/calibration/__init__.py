"""Calibration, which chooses the grids of a model's weights and activations."""
