"""Times the loss beside its peers, for `fpsloss bench`, the demo and benchmarks/."""
