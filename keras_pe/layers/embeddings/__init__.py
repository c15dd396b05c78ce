"""Token tables and heads: the two ends of a model."""
