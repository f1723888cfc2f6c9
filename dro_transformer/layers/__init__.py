"""The grid, actions and their families, and the layer."""
