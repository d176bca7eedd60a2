"""Grammars' masks."""
