"""From corpus files to token ids."""
