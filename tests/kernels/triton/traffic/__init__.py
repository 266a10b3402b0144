"""Launches and memory traffic of the Triton backend at model sizes, counted on meta tensors. No kernel runs."""
