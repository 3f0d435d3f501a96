"""Attacked images go out as files, and other people's come in to be judged."""
