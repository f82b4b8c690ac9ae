"""Hugging Face checkpoints: reading other tools' quantized weights, and writing compressed-tensors."""
