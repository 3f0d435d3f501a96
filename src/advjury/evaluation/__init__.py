"""Score tables, MEAD and DSS's protocol, their metrics, and the rows of results."""
