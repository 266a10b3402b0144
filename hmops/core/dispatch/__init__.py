"""Choosing the kernel for a call, and running it."""
