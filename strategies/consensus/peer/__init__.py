"""One device of a consensus, whether its packets are relayed or go over direct links."""
