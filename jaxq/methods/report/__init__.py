"""What quantization costs a model, site by site."""
