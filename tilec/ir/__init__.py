"""The intermediate representation: expressions, statements with effects, and analyses of them."""
