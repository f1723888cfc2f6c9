"""The files in which a parity-check matrix can come."""
