"""A JAX function as a graph that passes can rewrite and run. This layer knows nothing of quantization."""
