"""The types, granularity, rounding, packing, the gradient carrier and argument checks."""
