"""What a user declares: a model, its target, its variants and a sweep."""
