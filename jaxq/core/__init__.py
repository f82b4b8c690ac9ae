"""The types, granularity, rounding, min-max, packing, the gradient carrier and argument checks."""
