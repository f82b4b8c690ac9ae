"""AIMET encodings files."""
