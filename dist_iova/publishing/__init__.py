"""The nightly job: trains behind a quality gate, publishes, and rolls back."""
