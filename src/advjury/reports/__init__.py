"""Results, tables and pages, made from score tables alone."""
