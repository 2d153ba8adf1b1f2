"""The parts of the schedule that a program takes over."""
