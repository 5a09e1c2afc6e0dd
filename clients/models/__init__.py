"""The Keras models: the built-in ones, and the user's own."""
