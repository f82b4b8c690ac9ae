"""Layouts, constant folding and unrolling, shared by the back ends that write a graph. No back end is imported here."""
