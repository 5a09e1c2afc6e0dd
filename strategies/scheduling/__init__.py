"""Which nodes train in a round."""
