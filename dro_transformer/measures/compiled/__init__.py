"""Transport between many short sequences. Importing this loads numba."""

from dro_transformer.measures.kernels import squared_distances
