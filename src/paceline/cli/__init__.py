"""The commands of the `paceline` program."""
