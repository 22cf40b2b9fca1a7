"""Running a reduction on tensors: what a `Problem` is, and the back ends that solve it. Internal."""
