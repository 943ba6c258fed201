"""sparsefuse inside other codebases. Importing a framework's module here registers our parts with it."""
