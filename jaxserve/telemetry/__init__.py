"""Logs, traces and progress."""
