"""Session files: storage, format upgrade, listing and verification."""
