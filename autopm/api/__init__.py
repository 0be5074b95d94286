"""What users call, and its transformations."""
