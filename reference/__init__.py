"""Each op's forward and VJP in plain torch: the specification, the fallback, and the source of higher derivatives.

Every function also works with the same extra leading axes on all of its tensors. Results are wide; the core rounds
them, once, to the dtypes of the op's shape rule.
"""
