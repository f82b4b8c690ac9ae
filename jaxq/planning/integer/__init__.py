"""Planning a full-integer model, in which the ops between the products pass codes to each other too."""
