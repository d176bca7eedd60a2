"""From the pictures that a caller gives to the pixels and placeholders that a vision tower takes."""
