"""Transport between many short sequences. Importing this loads numba."""

from dro_transformer.measures.compiled.kernels import squared_distances
