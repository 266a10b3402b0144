"""`hmops bench`: hmops against plain PyTorch, side by side. Private; docs/reference/performance.md has the method."""
