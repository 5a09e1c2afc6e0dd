"""What a node does: data, shards, models, Keras training and evaluation.

TensorFlow is imported only by way of `clients.backend`, so that data and settings can be checked
without waiting for it.
"""
