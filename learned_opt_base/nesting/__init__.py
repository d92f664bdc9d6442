"""How optimizers contain each other, and the bases that users subclass."""
