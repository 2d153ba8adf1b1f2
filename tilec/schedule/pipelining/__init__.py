"""Software pipelining: work of one iteration of a loop runs beside that of another."""
