"""Tables in every format, and the choice of their header and columns."""
