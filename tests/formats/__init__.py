"""Tests of encodings and files."""
