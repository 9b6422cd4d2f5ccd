"""The model card, and pushing a saved model to the Hub."""

from .pushing import Push, push

__all__ = ["Push", "push"]
