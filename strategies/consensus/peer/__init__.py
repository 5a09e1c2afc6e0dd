"""One node of a consensus, whatever carries its packets."""
