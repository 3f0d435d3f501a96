"""This package holds MEAD's and DSS's protocols, their metrics, and the rows of results."""
