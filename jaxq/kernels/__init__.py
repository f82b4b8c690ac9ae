"""Array-to-array contractions, and the choice of spelling per platform."""
