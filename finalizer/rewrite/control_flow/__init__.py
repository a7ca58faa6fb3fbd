"""Opens branches and loops into the main graph for the rules, and closes them to be written."""
