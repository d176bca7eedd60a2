"""Starts, talks to and ends cores."""
