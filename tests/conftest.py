import math
import signal

from dro_transformer.search import planting

# Small searches would run in NumPy at first. With this they test the kernels, in any order.
planting._spent = math.inf


# A shell's background jobs ignore Ctrl-C, which several tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)
