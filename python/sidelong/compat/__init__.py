"""Drop-ins for other libraries' kernels: a module for each, with that library's names and arguments."""
