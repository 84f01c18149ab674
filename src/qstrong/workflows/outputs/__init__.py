"""The commands' output directories, and the policy for replacing existing files."""
