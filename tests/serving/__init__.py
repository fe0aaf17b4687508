"""A package, so that its server ends with it and frees the shared cluster."""
