"""Reading and writing files. Each format has its own package, and the modules here are shared between them."""
