"""Notices that a core has failed, finds out why, and puts another to work."""
