"""A whole cluster inside one program."""
