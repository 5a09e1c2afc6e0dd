"""What the ServerApp does: the round loop, and the strategy that it is given."""
