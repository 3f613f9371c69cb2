"""The ops. Each checks its arguments, makes its outputs and calls the library."""
