"""The Wasserstein ball, its adversaries and the minimax loop."""
