"""The machinery behind `define_op`. Private: import its public names from `hmops`."""
