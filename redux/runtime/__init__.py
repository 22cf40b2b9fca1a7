"""The engines that run a `Plan` on tensors. Internal."""
