"""The public functions, their shape rules and their primitives. Import them from `hmops`."""
