"""The attention layer with its kernel, masks and caches."""
