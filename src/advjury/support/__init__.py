"""What every layer uses: files, identities, random draws, ranks and settings."""
