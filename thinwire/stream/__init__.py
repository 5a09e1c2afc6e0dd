"""The device link: one gRPC stream between each device and the server.

An idle device holds these modules in memory, so they import neither Flower nor NumPy.
"""
