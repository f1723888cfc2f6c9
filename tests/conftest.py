import math

from dro_transformer.search import planting

# Small searches would run in NumPy at first. With this they test the kernels, in any order.
planting._spent = math.inf
