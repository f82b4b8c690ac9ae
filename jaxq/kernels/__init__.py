"""Array-to-array contractions, and the choice of implementation per platform."""
