"""Upper bounds on the sizes that come from data, as formulas in the shapes of a function's arguments."""
