"""One small file for each family, over the shared layers. docs/models.md says how to add one."""
