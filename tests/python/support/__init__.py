"""References and generated inputs for the tests."""
