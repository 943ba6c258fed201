"""Adapters for other frameworks. Importing a framework's module here registers sparsefuse's models with it."""
