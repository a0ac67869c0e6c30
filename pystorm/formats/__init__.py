"""How rows are laid out in files and messages."""
