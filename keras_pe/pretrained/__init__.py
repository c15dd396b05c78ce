"""Reading files that other libraries saved."""
