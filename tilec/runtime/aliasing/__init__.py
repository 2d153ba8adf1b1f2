"""Arguments that share memory: whether they do, and whether the program then still has its serial result."""
