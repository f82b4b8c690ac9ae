"""Qualcomm QNN encodings."""
