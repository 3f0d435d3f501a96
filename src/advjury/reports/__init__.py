"""This package makes results, tables and pages from score tables alone."""
