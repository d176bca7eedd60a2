"""Shares requests among several cores, and moves them when one fails."""
