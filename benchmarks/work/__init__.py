"""The work itself. These modules are imported only inside the workers."""
