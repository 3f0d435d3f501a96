"""Every layer uses these modules for files, hashes, random draws, ranks and settings."""
