"""jaxq's own file format, and the support that pickle and `jax.export` need to store its types."""
