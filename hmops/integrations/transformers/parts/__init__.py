"""Forwards on hmops, each for one kind of stock module."""
