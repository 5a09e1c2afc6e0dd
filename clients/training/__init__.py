"""Local training and evaluation, as compiled TensorFlow functions."""
