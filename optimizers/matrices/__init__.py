"""What the rules that work on matrices share."""
