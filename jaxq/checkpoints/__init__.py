"""Hugging Face checkpoints: other tools' quantized weights in, and compressed-tensors out."""
