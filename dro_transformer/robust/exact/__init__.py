"""Adversaries that find the exact worst case: over lists, by enumeration, by branch and bound."""
