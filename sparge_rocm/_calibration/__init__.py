"""Per-head thresholds for an error budget, and the file that stores them."""
