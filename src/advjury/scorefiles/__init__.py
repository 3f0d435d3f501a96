"""This package reads and evaluates users' tables of scores, for `advjury aggregate`."""
