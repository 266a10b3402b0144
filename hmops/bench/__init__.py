"""`hmops bench`: hmops against plain PyTorch, side by side. Private; docs/performance.md has the method."""
