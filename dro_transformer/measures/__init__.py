"""Measures with positions, their push-forward, quantizer and Wasserstein distances."""
