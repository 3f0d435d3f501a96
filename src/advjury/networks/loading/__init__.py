"""This package makes a classifier from checkpoints, hubs and users' code."""
