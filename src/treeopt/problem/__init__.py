"""The problem over integer cells that every solver takes."""
