"""What the processes of one run need to agree, and to stop together."""
