"""Everything as wide as the catalogue: `plain` defines each operation, `fast` tiles it over `cpu` or `gpu` kernels."""
