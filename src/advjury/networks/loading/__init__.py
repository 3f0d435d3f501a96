"""Making a classifier from checkpoints, hubs and users' code."""
