"""Storm SQL: a script of tables and INSERTs becomes a topology."""
