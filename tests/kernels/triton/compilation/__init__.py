"""The compile check: record the launches that the library would make on a chip, and compile each one for it."""
