"""Where pods fit, why they do not, and what would make room. Pure, like the folds that use it."""
