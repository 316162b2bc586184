"""Being here puts this folder on the path, so that slow/ can import fault_tools."""
