"""A file for each range method. `interface.py` imports them all, so a new one needs no other change."""
