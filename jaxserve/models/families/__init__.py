"""One small file for each family, over the shared layers. docs/internals/adding-a-family.md says how to add one."""
