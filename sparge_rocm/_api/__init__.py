"""The public functions: each validates its arguments, and hands a problem to an op."""
