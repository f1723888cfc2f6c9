"""Globally optimal and Wasserstein-robust training of small Transformers."""

from dro_transformer._version import __version__ as __version__
