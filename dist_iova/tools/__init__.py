"""`bench`, `doctor`, `demo` and `dashboard`."""
