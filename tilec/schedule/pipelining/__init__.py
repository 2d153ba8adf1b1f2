"""Software pipelining: the statements of a loop get stages, and work on different iterations at once.

`loads` gives stages to what can start early, `modulo` to the GEMMs, `releases` to the release of their tiles, and
`tiles` to a persistent block's stores. `copies` gives a second copy to each value that crosses stages. `expand` writes
the code.
"""
