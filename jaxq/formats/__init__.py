"""Encodings and files."""
