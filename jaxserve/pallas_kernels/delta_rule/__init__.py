"""The recurrences of a gated delta net."""
