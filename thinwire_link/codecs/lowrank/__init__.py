"""The codecs `budget` and `lowrank`, which send each layer as a quantized low-rank matrix.

`blocks` arranges a model's arrays as matrices. `approximation` is what is sent of each: rank-one
`terms`, then a correction of each value. `vectors` entropy-codes their integers, with the help of
`memory`. The sender finds them with `fitting` and its `quantizers`, and shares out the bytes with
`allocation`, by each block's `importance`.
"""
