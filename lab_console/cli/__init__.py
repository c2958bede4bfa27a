"""The `lab` command: a file for each subcommand. Heavy imports go inside functions, so that help is instant."""
