"""Random programs, crossed with random recipes. `make fuzz` runs any number of them."""
