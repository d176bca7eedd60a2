"""Checks a request before any core sees it."""
