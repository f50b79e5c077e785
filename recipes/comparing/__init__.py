"""What `recipes.compare` is made of."""
