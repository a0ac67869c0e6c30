"""The process that runs tasks: the threads, sockets and clock around the engine."""
