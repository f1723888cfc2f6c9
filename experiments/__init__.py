"""One seeded script per question. Run one with ``python -m experiments.NAME``."""
