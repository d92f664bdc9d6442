"""Between the dtype that a number is stored in and the one that it is computed in."""
