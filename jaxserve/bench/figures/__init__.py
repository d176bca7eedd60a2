"""Measures the table of docs/reference/performance.md. A figure is a public function from a Setup to its rows."""
