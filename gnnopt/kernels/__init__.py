"""One schedule for a fused region, and the back ends that print it."""
