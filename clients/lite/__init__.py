"""Training with LiteRT, for nodes without TensorFlow.

    conversion.py   on the server: a Keras model and its loss as graphs (gradients.py), checked
    program.py      what a node gets: those graphs, and how to make and to save the weights
    learner.py      on a node: trains, scores and saves with that, through graph.py
    philox.py       TensorFlow's seeded random numbers, for the first weights and for dropout

Only the first two modules import TensorFlow.
"""
