"""Transformer and classical decoders, their training and their error rates."""
