"""Qualcomm QNN's encodings."""
