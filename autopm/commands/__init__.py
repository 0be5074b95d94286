"""The parts of the command line: reading its values, finding the program, and `plan` and `check`."""
