"""Placeholder."""

raise ImportError
