"""What `Compressed` adds to a link's rounds so that any Flower app can use them as it is."""
