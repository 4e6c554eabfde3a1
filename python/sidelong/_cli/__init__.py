"""What the `sidelong` command runs. Its flags are public; these modules are not."""
