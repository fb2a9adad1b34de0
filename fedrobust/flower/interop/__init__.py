"""Flower's own strategies and apps here, and our rules in ordinary Flower apps."""
