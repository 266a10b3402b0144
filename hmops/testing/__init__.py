"""Checks of gradients, transforms and backends."""
