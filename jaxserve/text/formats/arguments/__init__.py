"""The notations other than JSON in which models write a call's arguments: how to read them, and their grammars."""
