"""Further inputs, to find the size, layout or value at which a variant goes wrong."""
