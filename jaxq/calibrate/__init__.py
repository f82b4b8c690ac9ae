"""Ranges from data."""
