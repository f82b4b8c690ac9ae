"""Deciding what to quantize: recipes, sites, and the passes that find them in a model's graph."""
