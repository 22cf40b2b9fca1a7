"""From a reduction to a `Plan`: which parts are hoisted, and which sums over features are matrix products."""
