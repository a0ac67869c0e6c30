"""What users write: components, groupings, the builder and settings."""
