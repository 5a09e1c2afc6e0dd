"""What `Compressed` adds to a `ServerLink`, so that any Flower app can use it as it is."""
