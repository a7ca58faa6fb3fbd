"""One pass a file. `rule` has their form, and `order` finds and runs them."""
