"""What torch must be told about an op: its library entry, and its rules for vmap, the compile cache and FLOPs."""
