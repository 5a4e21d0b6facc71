"""One HTTP pipeline with two fronts: the proxy and the SDK transport."""
