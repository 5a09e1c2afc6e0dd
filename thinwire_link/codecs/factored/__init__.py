"""Updates as sums of quantized rank-one pieces: the parts of `budget` and `lowrank`."""
