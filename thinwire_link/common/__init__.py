"""What the link shares with the packages above it: errors, records, seeds and saved state."""
