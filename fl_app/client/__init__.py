"""What the ClientApp does with a message."""
