"""Objects as values: flattening, equality, checked fields, names and gin."""
