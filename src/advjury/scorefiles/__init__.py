"""Tables of other people's scores, for `advjury aggregate`."""
