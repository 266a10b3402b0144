"""`hmops demo`: a small byte-level language model that uses every op family. Private, but meant to be read."""
