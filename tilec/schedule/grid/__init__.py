"""How the program's grid is dealt to the blocks of a launch."""
