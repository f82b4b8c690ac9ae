"""The types, granularity, rounding, min-max, packing, the gradient route and argument checks."""
