"""The hub, models' folders, adapters' files and the disk cache."""
