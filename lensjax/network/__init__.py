"""The description of a network: types, settings, initializers and `Model`. It runs no tick."""
