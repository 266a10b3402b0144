"""Where an op's derivatives come from, and how autograd reaches them."""
